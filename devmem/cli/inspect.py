"""`devmem inspect`: the memory that a model needs on each device, before anything is allocated."""

import argparse
from pathlib import Path
from typing import Any

import devmem
from devmem.cli._commands import add_command
from devmem.errors import InvalidState, LimitExceeded, OutOfDeviceMemory


def register(commands: Any) -> None:
    summary = "show the memory that an ONNX model needs, and whether it fits each device"
    parser = add_command(commands, "inspect", summary, run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX file")
    add("--device", action="append", metavar="NAME", help="only this device (repeatable)")
    add("--memory-limit", type=int, metavar="N", help="keep the pool within N bytes")
    add(
        "--shape",
        action="append",
        default=[],
        type=_shape,
        metavar="INPUT=1x3x224x224",
        help="the shape of an input with symbolic sizes (repeatable)",
    )
    add("--html", metavar="FILE", help="write the memory map for the first device that it fits")


def run(options: argparse.Namespace) -> int:
    """The status is 1 if the model fits no device."""
    from devmem.onnx.loading import load, runnable

    model = runnable(options.model)
    devices = options.device or [devmem.device(), *devmem.devices()]
    shapes, fitting = dict(options.shape), []
    for device in dict.fromkeys(map(devmem.device, devices)):
        try:
            program = load(model, device, shapes=shapes, memory_limit=options.memory_limit)
            fits = _describe(program)
        except (OutOfDeviceMemory, LimitExceeded, InvalidState) as error:
            cause = error.__cause__ if isinstance(error, InvalidState) else error
            if not isinstance(cause, OutOfDeviceMemory | LimitExceeded):
                raise
            print(f"{device.id}  {device.name}\n  Does not fit. {cause}\n", flush=True)
        else:
            if fits:
                fitting.append(program)
    if options.html and fitting:
        title = f"{Path(options.model).name} on {fitting[0].device.id}"
        fitting[0].memory_map(title).save(options.html)
    return 0 if fitting else 1


def _describe(program: devmem.Program) -> bool:
    device, memory = program.device, program.memory
    fits = memory.first_run_bytes <= device.limits.memory
    lines = [f"input {name}: {x.dtype}{list(x.shape)}" for name, x in program.inputs.items()]
    lines += str(memory).splitlines()
    share = f"{memory.first_run_bytes / device.limits.memory:.1%} of {device.limits.memory:,} bytes"
    lines.append(f"{'Fits' if fits else 'Does not fit'}: {share}.")
    print(f"{device.id}  {device.name}", *lines, sep="\n  ", end="\n\n", flush=True)
    return fits


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    extents = sizes.lower().replace(",", "x").split("x")
    if not name or not all(map(str.isdecimal, extents)):
        raise argparse.ArgumentTypeError(f"write a shape as image=1x3x224x224, not {text!r}")
    return name, tuple(map(int, extents))
