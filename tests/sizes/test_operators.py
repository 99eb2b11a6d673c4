"""Every operator, compiled for ranges of sizes, against its eager calls."""

import inspect
import logging
import re
import zlib

import numpy as np
import pytest
import sized_calls
from sized_calls import CALLS, EXTENTS

import devmem
from devmem import ops
from devmem.launch import library
from devmem.runtime.trees import tensors_in
from devmem_conformance import check
from devmem_conformance.cases._common import sample


def test_every_operator_is_called():
    named = set(re.findall(r"\w+", inspect.getsource(sized_calls)))
    functions = {name for name in ops.__all__ if not inspect.isclass(getattr(ops, name))}
    assert functions - named == {"valid_rectangle"}  # which takes no tensor


def shape_of(axes, extents):
    return [int(axis) if axis.isdigit() else extents[axis] for axis in axes]


def choices(rng):
    """The ends of all ranges, and sizes between them."""
    for pick in (rng.choice, min, max, rng.choice, rng.choice):
        yield {letter: int(pick(extents)) for letter, extents in EXTENTS.items()}


@pytest.mark.long
@pytest.mark.parametrize("name", CALLS)
def test_a_few_executables_serve_all_sizes(device, name, caplog, monkeypatch):
    call, rng = CALLS[name], np.random.default_rng(zlib.crc32(name.encode()))
    specs = [devmem.Spec(shape_of(axes, EXTENTS), dtype) for dtype, axes in call.parsed()]
    program = devmem.compile(call.function, *specs, device=device)
    for extents in choices(rng):
        inputs = [sample(rng, shape_of(axes, extents), dtype) for dtype, axes in call.parsed()]
        with monkeypatch.context() as patch, caplog.at_level(logging.INFO, "devmem"):
            patch.delattr(library, "_build_as")
            found = tensors_in(program(*inputs))
        assert not caplog.messages
        expected = tensors_in(call.function(*map(device.tensor, inputs)))
        for k, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            what, wanted = f"result {k} for {[x.shape for x in inputs]}", theirs.numpy()
            if wanted.dtype.kind == "f":  # the largest result stands in for a sum's terms
                check.dot(ours, wanted, abs(wanted[np.isfinite(wanted)]).max(initial=0), what)
            else:
                check.exact(ours, wanted, what)
    assert len(program.executables()) <= call.executables
