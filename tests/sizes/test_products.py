"""Products and windows at sizes that vary, with the CPU in the role of a GPU."""

import numpy as np
import pytest

import devmem
from devmem import ops
from devmem_conformance import check
from devmem_conformance.cases._products import correlation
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


def test_a_long_epilogue_fits_beside_the_sizes(cpu):
    rng = np.random.default_rng(0)
    w, traces = rng.standard_normal((8, 64, 3, 3), np.float32), []
    shifts = rng.standard_normal((4, 8, 1, 1), np.float32)

    def function(x):
        traces.append(x.shape)
        y = ops.conv2d(x, w, strides=2, pads=(x.shape[2] % 2, x.shape[3] % 2, 1, 1))
        for k, shift in enumerate(shifts):
            y = y * (0.5 + k) + shift - (2.0 + k)
        return y

    first, second, third = (
        rng.standard_normal((n, 64, 3 * n, 4 * n + 1), np.float32) for n in (2, 3, 4)
    )
    program = devmem.compile(function, first, device=cpu)
    program(second)
    traces.clear()
    result = program(third).numpy()
    assert not traces
    np.testing.assert_allclose(result, function(cpu.tensor(third)).numpy(), rtol=1e-4, atol=1e-3)


def test_a_range_of_widths_in_which_a_block_holds_one_row(cpu):
    rng = np.random.default_rng(0)
    w, x = (rng.standard_normal(shape, np.float32) for shape in ((4, 64, 3, 3), (1, 64, 3, 123)))
    spec = devmem.Spec((1, 64, 3, range(120, 128)))
    program = devmem.compile(lambda x: ops.conv2d(x, w, pads=1, method="direct"), spec, device=cpu)
    check.dot(program(x), *correlation(x, w, pads=(1, 1, 1, 1)))
