"""Products and windows at sizes that vary, with the CPU in the role of a GPU."""

import numpy as np
import pytest

import devmem
from devmem import ops
from devmem_conformance.catalogue import all_cases

CASES = [case for case in all_cases() if case.id.startswith("operators/any_size/")]


@pytest.fixture(scope="module")
def gpu(cpu):
    with cpu.reopen(lockstep=32, vector_bytes=16, bindings=4, byte_dot=None) as device:
        yield device


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_a_gpus_schedules_serve_every_size(gpu, case):
    case.run(gpu)


def test_weights_are_packed_once_for_all_sizes(cpu):
    rng = np.random.default_rng(0)
    wide, narrow = (rng.standard_normal((48, 48, k, k), np.float32) for k in (3, 2))
    shapes = (1, 48, 40, 44), (1, 48, 30, 50), (1, 48, 3, 2), (1, 48, 1, 1)
    with cpu.reopen() as device:
        program = devmem.compile(
            lambda x: ops.conv2d(ops.conv2d(x, wide, pads=1), narrow, pads=1),
            devmem.Spec(shapes[0]),
            device=device,
        )
        packings = set()
        for shape in shapes:
            program(np.ones(shape, np.float32))
            prepared = program.schedule().preparation
            packings.add(tuple((x.kernel.name, *(t.shape for t in x.operands)) for x in prepared))
    assert len(packings) == 1 and len(packings.pop()) > 2
