"""Which tiles leave Winograd's algorithm. The conformance suite checks the results."""

import numpy as np
import pytest

import devmem
from devmem import ops

_RNG = np.random.default_rng(0)
_WEIGHTS = _RNG.standard_normal((64, 64, 3, 3), np.float32)
_NORMAL = _RNG.standard_normal((1, 64, 32, 32), np.float32)


@pytest.fixture
def direct_tiles(cpu):
    """Find the tiles whose bits change when a weight of the last filter becomes NaN.

    That sends every tile down the direct path, so a tile that does not change was on it already.
    """
    spoilt = _WEIGHTS.copy()
    spoilt[-1, 0, 0, 0] = np.nan
    programs = [
        devmem.compile(lambda x, w=w: ops.conv2d(x, w, pads=1), _NORMAL, device=cpu)
        for w in (_WEIGHTS, spoilt)
    ]

    def find(x):
        usual, direct = (program(x).numpy()[0, :-1].view(np.int32) for program in programs)
        return np.argwhere((usual == direct).reshape(-1, 8, 4, 8, 4).all((0, 2, 4))).tolist()

    return find


@pytest.mark.parametrize(
    "x",
    [_NORMAL, np.maximum(_NORMAL, 0) * 1000, _RNG.integers(0, 256, _NORMAL.shape).astype("f4")],
    ids=["normal", "rectified", "bytes"],
)
def test_ordinary_data_takes_no_direct_sum(direct_tiles, x):
    assert direct_tiles(x) == []


@pytest.mark.parametrize("value", [-9999, 1e6, np.inf, np.nan])
def test_only_the_tiles_that_hold_an_outlier_are_summed_directly(direct_tiles, value):
    x = _NORMAL.copy()
    x[0, 7, 10, 20] = value
    assert direct_tiles(x) == [[2, 4], [2, 5]]


@pytest.mark.parametrize("spoilt", [None, (0, 0, 0, 3), (1, 5, 61, 33)], ids=str)
def test_narrow_bands_keep_the_algorithm(cpu, spoilt):
    """Neither the channels nor the columns fill the last vector or tile."""
    weights, x = _WEIGHTS[:44, :44] / 24, np.resize(_NORMAL, (2, 44, 62, 34))
    if spoilt:
        x[spoilt] = np.nan

    def network(x, method="auto"):
        x = ops.conv2d(x, weights, pads=1, method="direct")
        for _ in range(2):
            y = ops.conv2d(x, weights, pads=1, method=method)
            x = x + ops.conv2d(y, weights, pads=1, method=method)
        return ops.conv2d(x, weights[:2], pads=1, method="direct")

    program = devmem.compile(network, x, device=cpu, memory_limit=24 * x[0, :, 0].nbytes)
    kernels = {each.operator: each.kernel.name for each in program.schedule().launches}
    assert [*kernels.values()].count("winograd_in_one") == 4
    expected = network(cpu.tensor(x), "direct").numpy()
    np.testing.assert_allclose(program(x).numpy(), expected, atol=1e-4)
