"""Sorting, selecting and scattering in programs that serve all sizes, against NumPy."""

import logging

import numpy as np
import pytest

import devmem
from devmem import Spec, ops
from devmem.errors import OutOfRange
from devmem_conformance import selecting
from devmem_shaders.sizes import smaller

LENGTHS = range(2, 1501)
SAMPLES = 2, 3, 19, 700, 1500


@pytest.fixture
def compiles(caplog):
    """The reports of compiles during calls."""
    with caplog.at_level(logging.DEBUG, "devmem"):
        yield lambda: [x.message for x in caplog.records if "compil" in x.message.lower()]


def assert_all_equal(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), wanted, strict=True)


def test_lengths_vary_without_a_compile(device, compiles):
    def function(x):
        x = x[2:]  # an input's own extents of 0 and 1 are never symbolic
        best, order = ops.top_k(x, smaller(x.size, 300))
        table = ops.tile(x.reshape(x.size, 1), (1, 2))
        sums = ops.scatter_elements(x, order // 2, best, 0, "add")
        return order, table[order], sums, ops.pad(ops.concat([x, best]), [(best.size, 1)])

    program = devmem.compile(function, Spec((LENGTHS,)), device=device)
    for length in SAMPLES:
        given = np.random.default_rng(length).standard_normal(length, np.float32)
        x = given[2:]
        order = selecting.order(x, descending=True)[:300]
        sums = selecting.scattered(x, (order // 2,), x[order], "add")
        padded = np.pad(np.append(x, x[order]), (order.size, 1))
        assert_all_equal(program(given), [order, np.stack([x[order]] * 2, 1), sums, padded])
    assert not compiles()


def test_counts_from_data_vary_without_a_compile(device, compiles):
    def detect(boxes, scores):
        is_good = scores > 0
        boxes, scores = boxes[is_good], scores[is_good]
        scores, order = ops.top_k(scores, smaller(scores.size, 1100))
        kept = ops.non_max_suppression(boxes[order][None], scores[None, None], None, 0.25)
        return ops.nonzero(is_good)[0][order][kept[:, 2]]

    program = devmem.compile(detect, Spec((1500, 4)), Spec(1500), device=device)
    rng = np.random.default_rng(0)
    first = rng.integers(0, 60, (1500, 2))
    boxes = np.hstack([first, first + rng.integers(1, 7, first.shape)]).astype(np.float32)
    for count in 0, 1, 1500, 17, 700:
        scores = (count - rng.permutation(1500)).astype(np.float32)
        least = max(count - 1100, 0)
        expected = selecting.kept_boxes(boxes[None], scores[None, None], count, 0.25, least)
        assert_all_equal([program(boxes, scores)], [expected[:, 2]])
    assert not compiles()


def test_an_axis_may_turn_out_empty(device):
    padded, first = (
        devmem.compile(function, Spec((range(2, 9),)), device=device)
        for function in (lambda x: ops.pad(x[3:], 1, value=5), lambda x: ops.gather(x[3:], [0]))
    )
    x = np.arange(4, dtype=np.float32)
    with pytest.raises(OutOfRange, match="outside axis 0"):
        first(x[:3]).numpy()
    assert first(x).numpy().tolist() == [3]
    assert [padded(x[:n]).numpy().tolist() for n in (3, 4)] == [[5, 5], [5, 3, 5]]


def test_maps_and_regions_vary_without_a_compile(device, compiles):
    def function(x, regions):
        theta = np.float32([[[1, 0.25, 0], [-0.5, 1, 0.125]]])
        grid = ops.affine_grid(x.device.tensor(theta), x.shape[2:])
        images = ops.cast(regions[:, 0] * 0, "int32")
        return grid, ops.grid_sample(x, grid), ops.roi_align(x, regions, images, 2)

    specs = Spec((1, 5, range(2, 40), range(2, 40))), Spec((range(2, 9), 4))
    program, rng = devmem.compile(function, *specs, device=device), np.random.default_rng(0)
    for height, width, count in (2, 2, 2), (7, 39, 3), (39, 18, 8):
        x = rng.standard_normal((1, 5, height, width), np.float32)
        regions = np.sort(rng.uniform(0, 30, (count, 4))).astype(np.float32)
        grid, sampled, pooled = (each.numpy() for each in program(x, regions))
        expected = selecting.grid_sample(x, grid, "linear", "zeros", False)
        np.testing.assert_allclose(sampled, expected, atol=1e-4)
        for result, region in zip(pooled, regions, strict=True):
            expected = selecting.roi_align(x[0], region, (2, 2), 0, "average", True)
            np.testing.assert_allclose(result, expected, atol=1e-4)
    assert not compiles()
