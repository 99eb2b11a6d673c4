"""Derived halos, against radii worked out by hand and against whole runs on noise."""

import dask.array as da
import numpy as np
import pytest

import devmem
from devmem import ops
from devmem.dask import map_tiles
from devmem.halos import derive

RNG = np.random.default_rng(0)
PHOTO = RNG.integers(0, 256, (96, 96, 3), np.uint8)
TABLE = RNG.permutation(256).astype(np.uint8)


def weights(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def as_network(layers):
    return lambda x: ops.transpose(layers(ops.network_input(x))[0], (1, 2, 0))


def u_net(x):
    fine = ops.relu(ops.conv2d(x, weights(4, 3, 3, 3), pads=1))
    coarse = ops.conv2d(ops.max_pool(fine, 2, strides=2), weights(4, 4, 3, 3), pads=1)
    coarse = ops.batch_norm(coarse, *abs(weights(4, 4)))
    raised = ops.conv_transpose2d(coarse, weights(4, 4, 2, 2), strides=2)
    return ops.softmax(ops.concat([fine, raised], 1), axis=1)


def there_and_back(x):
    """It reads no neighbour, but a tile's first rows are blank like the image's."""
    return ops.pad(x[5:], ((5, 0), (0, 0), (0, 0)))


def resized(factor, **options):
    def layers(x):
        other = ops.resize(x, scales=(factor, factor), **options)
        return ops.resize(other, x.shape[2:], **options)

    return as_network(layers)


def scaled(interpolation):
    def function(x):
        small = ops.scale(x, (x.shape[0] // 4, x.shape[1] // 2), interpolation)
        return ops.scale(small, x.shape[:2], interpolation)

    return function


def padded_by_hand(x):
    padded = ops.pad(x, ((0, 0), (0, 0), (2, 2), (0, 4)), "reflect")
    return ops.average_pool(padded, 5)


EXACT = {
    "pointwise": (lambda x: ops.gather(TABLE, ops.cast(ops.to_grey(x), "int32")), 0, 0),
    "channels": (lambda x: ops.argmax(ops.gather(x, [2, 0], axis=2), 2), 0, 0),
    "brightest": (lambda x: ops.gather_elements(x, ops.argmax(x, 2, keepdims=True), 2), 0, 0),
    "matrix": (lambda x: ops.cumsum(ops.cast(x, "float32") @ weights(3, 2), 2), 0, 0),
    "longest path": (lambda x: ops.sobel(ops.gaussian5x5(x), 7)[0] + ops.cast(x, "int32"), 5, 5),
    "stacked": (lambda x: ops.sum(ops.stack(ops.scharr(x)), 0), 1, 1),
    "gradient": (lambda x: ops.hog_gradient(x)[0], 1, 1),
    "oblong": (lambda x: ops.convolve(x, np.arange(27).reshape(3, 9)), 1, 4),
    "blank rows": (there_and_back, 5, 0),
    "dilated": (
        as_network(lambda x: ops.conv2d(x, weights(2, 3, 3, 1), pads=(3, 0, 3, 0), dilations=3)),
        3,
        0,
    ),
    "bytes": (
        lambda x: ops.quantized_conv2d(
            x.reshape(1, *x.shape), np.ones((2, 3, 3, 3), np.uint8), 0, 0, pads=1, layout="nhwc"
        )[0],
        1,
        1,
    ),
    "padded": (as_network(padded_by_hand), 2, 4),
    "response": (
        as_network(lambda x: ops.local_response_norm(x, 5, alpha=1, mode="in_map_1d")),
        0,
        2,
    ),
    "u-net": (as_network(u_net), 4, 4),
}
RESAMPLED = {
    "area": scaled("area"),
    "nearest": scaled("nearest"),
    "bilinear": scaled("bilinear"),
    "cubic": resized(2, mode="cubic"),
    "antialias": resized(0.25, mode="linear", antialias=True),
    "asymmetric": resized(0.5, coordinates="asymmetric", nearest_mode="ceil"),
}
FUNCTIONS = {name: function for name, (function, *_) in EXACT.items()} | RESAMPLED


@pytest.mark.parametrize("name", EXACT)
def test_the_halo_is_the_sum_of_the_radii(cpu, name):
    function, *radii = EXACT[name]
    program = devmem.compile(function, PHOTO, device=cpu)
    graphs = [program.trace(devmem.Spec((n, n, 3), "uint8")) for n in (32, 64)]
    assert [derive(*graphs, axis).pixels for axis in (0, 1)] == radii


@pytest.mark.parametrize("name", FUNCTIONS)
def test_tiles_equal_one_whole_run(monkeypatch, name):
    monkeypatch.setenv("DEVMEM_DEVICE", "cpu")
    program = devmem.compile(FUNCTIONS[name], PHOTO)
    tiled = map_tiles(program, da.from_array(PHOTO, (48, 48, 3)))
    assert tiled.numblocks[:2] == (2, 2)
    np.testing.assert_allclose(tiled.compute(), program(PHOTO).numpy(), rtol=1e-5, atol=1e-5)


def test_a_mirror_at_the_images_edge_stays_inside_its_tile(monkeypatch):
    def mirrored(x, pad):
        ahead = pad(x, ((0, 4), (0, 0), (0, 0)), "reflect")[5:]
        return pad(ahead, ((2, 0), (0, 0), (0, 0)), "reflect")[:-1]

    monkeypatch.setenv("DEVMEM_DEVICE", "cpu")
    program = devmem.compile(lambda x: mirrored(x, ops.pad), PHOTO)
    tiled = map_tiles(program, da.from_array(PHOTO, (1, -1, -1)))
    assert np.array_equal(tiled.compute(), mirrored(PHOTO, np.pad))
