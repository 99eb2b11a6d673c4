"""A program of fixed shapes for C: an object file, a header and a file of weights."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING, Any, NamedTuple

from devmem.errors import InvalidArgument, Unsupported
from devmem.hal.driver import Binary
from devmem.hal.files import replacing
from devmem.memory.faults import FLAG_BYTES
from devmem.memory.slot import Slot
from devmem.memory.spans import Block
from devmem.memory.weight_file import WeightFile
from devmem.runtime.dispatches import Address, dispatches_of
from devmem.runtime.executable import Executable, Result
from devmem.runtime.packing import write_weights
from devmem.runtime.program import BuiltProgram
from devmem.runtime.saved.compatibility import described
from devmem.runtime.trees import map_tensors
from devmem.spec import Dtype, Spec
from devmem_shaders.sizes import round_up

if TYPE_CHECKING:
    from devmem.memory.device import Device

_ALIGNMENT = 64
_WEIGHTS, _ARENA = 0, 1
"""The numbers of two blocks. The inputs and the results follow."""
_C_TYPES = {"float32": "float", "float16": "uint16_t", "bool": "uint8_t"}


class _Parameter(NamedTuple):
    name: str
    slot: Slot
    spec: Spec
    written: bool


class _Unloaded(NamedTuple):
    handle: Binary


def export(
    path: str | os.PathLike[str], program: BuiltProgram, outputs: Sequence[str]
) -> list[str]:
    """Write the files, which take their name from `path`, and return their paths."""
    device, inputs, content = program.device, program.inputs, program.content()
    if (
        content.routine
        or len(content.executables) != 1
        or content.executables[0].arithmetic.symbols
    ):
        raise Unsupported(
            "A program for C has fixed shapes, no control flow and no sizes that depend on data."
        )
    (executable,) = content.executables
    stem = re.sub(r"\.(o|h|weights)$", "", os.fspath(path))
    name = _identifier(os.path.basename(stem))
    if not name[:1].isalpha():
        raise InvalidArgument(f"The name of {stem} must start with a letter, as C's names do.")
    parameters = _parameters(executable, inputs, outputs)
    places, flags_at, scratch_at = _arena(executable)
    scratch = max((getattr(step.kernel, "scratch", 0) for step in executable.steps), default=0)
    checks = [slot.check for slot in executable.slots("flag") if slot.check]
    device.connection.build(lambda driver: driver.object_file(name, []))  # or it refuses now
    paths = [f"{stem}.{suffix}" for suffix in ("o", "h", "weights")]
    with ExitStack() as stack:
        code, header, weights = (stack.enter_context(replacing(each)) for each in paths)
        offsets = write_weights(weights, device, [(executable, executable.slots("constant"))])
        places |= {slot: (_WEIGHTS, offset) for slot, offset in offsets.items()}
        places |= {x.slot: (number, 0) for number, x in enumerate(parameters, _ARENA + 1)}
        code.write(_object(device, f"{name}_kernels", executable, places))
        weights.flush()
        checksums = WeightFile(weights, paths[2]).whole_checksums
        mark = hashlib.sha256(repr(checksums).encode()).digest()[:8]
        weights.seek(0, os.SEEK_END)
        weights.write(mark)  # the header knows it too
        template = files(__package__).joinpath("header.h.in").read_text(encoding="utf-8")
        text = Template(template).substitute(
            name=name,
            NAME=name.upper(),
            device=_comment("{name} ({driver})".format_map(described(device))),
            weights_bytes=weights.tell(),
            arena_bytes=round_up(max(scratch_at + scratch, 1), _ALIGNMENT),
            sizes="".join(_size(name, x) for x in parameters),
            parameters="".join(f",\n    {_declaration(x)}" for x in parameters),
            blocks="".join(f", (void *){x.name}" for x in parameters),
            mark=", ".join(map(str, mark)),
            scratch_at=scratch_at,
            first_flag=flags_at // FLAG_BYTES,
            checks=len(checks),
            messages="".join(f",\n        {_string(check.message)}" for check in checks),
        )
        header.write(text.encode())
    return paths


def _parameters(
    executable: Executable, inputs: dict[str, Spec], outputs: Sequence[str]
) -> list[_Parameter]:
    written = {executable.inputs[k] for k in executable.changed_inputs()}
    results: list[Result] = []
    map_tensors(results.append, executable.results)
    found = [
        _Parameter(f"in_{name}", slot, spec, slot in written)
        for (name, spec), slot in zip(inputs.items(), executable.inputs, strict=True)
    ]
    for name, x in zip(outputs or map(str, range(len(results))), results, strict=True):
        spec = Spec(x.shape, x.dtype)
        found.append(_Parameter(f"out_{name}", x.slot, spec, True))
    parameters: dict[str, _Parameter] = {}
    for parameter in found:
        name = _identifier(parameter.name).lower()
        while name in parameters:
            name += f"_{len(parameters)}"
        parameters[name] = parameter._replace(name=name)
    return [*parameters.values()]


def _arena(executable: Executable) -> tuple[dict[Slot, tuple[int, int]], int, int]:
    """The places of the temporaries and flags, and where the flags and the scratch start."""
    assert executable.plan
    starts = [0]
    for size in (size for sizes in executable.plan.sizes for size in sizes):
        starts.append(round_up(starts[-1] + size, _ALIGNMENT))
    places = {
        slot: (_ARENA, starts[region] + offset)
        for slot, (region, offset) in executable.plan.places.items()
    }
    flags, flags_at = executable.slots("flag"), starts[-1]
    places |= {flag: (_ARENA, flags_at + k * FLAG_BYTES) for k, flag in enumerate(flags)}
    if executable.flags:
        places[executable.flags] = _ARENA, flags_at
    return places, flags_at, round_up(flags_at + len(flags) * FLAG_BYTES, _ALIGNMENT)


def _object(
    device: Device,
    name: str,
    executable: Executable,
    places: dict[Slot, tuple[int, int]],
) -> bytes:
    numbers = {number for number, _ in places.values()}
    blocks = {number: Block(number, 1 << 62, _ALIGNMENT, None, False) for number in numbers}
    addresses: dict[Slot, Address] = {x: (blocks[k], at) for x, (k, at) in places.items()}
    kernels: Any = {step.kernel: _Unloaded(step.kernel) for step in executable.steps}  # type: ignore[arg-type]
    dispatches = dispatches_of(executable.steps, kernels, addresses, device.limits)
    return device.connection.build(lambda driver: driver.object_file(name, dispatches))


def _identifier(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text, flags=re.ASCII).strip("_")


def _comment(text: str) -> str:
    return text.replace("*/", "* /")


def _string(text: str) -> str:
    plain = (c if c.isascii() and c.isprintable() else " " for c in text)
    return '"{}"'.format(re.sub(r'[\\"?]', r"\\\g<0>", "".join(plain)))


def _c_type(dtype: Dtype) -> str:
    return _C_TYPES.get(dtype.name, f"{dtype.name}_t")


def _declaration(x: _Parameter) -> str:
    return f"{'' if x.written else 'const '}{_c_type(x.spec.dtype)} *{x.name}"


def _size(name: str, x: _Parameter) -> str:
    count = x.spec.nbytes // x.spec.dtype.itemsize
    macro = f"{name}_{x.name}_ELEMENTS".upper()
    return f"#define {macro} {count}u /* {x.spec.dtype}{list(x.spec.shape)} */\n"
