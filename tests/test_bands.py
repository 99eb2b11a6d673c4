"""Bands go through everything local, and give the results of eager calls."""

import numpy as np
import pytest

import devmem
from devmem import ops


class Layers:
    """Convolutions with small whole weights, whose sums are exact. Each trace gets the same."""

    def __init__(self):
        self._rng = np.random.default_rng(0)

    def __call__(self, x, filters, size=3, stride=1):
        w = self._rng.integers(-1, 2, (filters, x.shape[1], size, size)).astype(np.float32)
        return ops.conv2d(x, w, pads=size // 2, strides=stride, method="direct")


def image(*shape):
    return np.random.default_rng(1).integers(-3, 4, shape).astype(np.float32)


def depth_to_space(x, order):
    batch, channels, height, width = x.shape
    depth = channels // 4
    if order == "DCR":
        parts = ops.transpose(x.reshape(batch, 2, 2, depth, height, width), (0, 3, 4, 1, 5, 2))
    else:
        parts = ops.transpose(x.reshape(batch, depth, 2, 2, height, width), (0, 1, 4, 2, 5, 3))
    return parts.reshape(batch, depth, 2 * height, 2 * width)


def space_to_depth(x):
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, channels, height // 2, 2, width // 2, 2)
    parts = ops.transpose(blocks, (0, 3, 5, 1, 2, 4))
    return parts.reshape(batch, 4 * channels, height // 2, width // 2)


def channel_shuffle(x):
    batch, channels, *sides = x.shape
    parts = ops.transpose(x.reshape(batch, 2, channels // 2, *sides), (0, 2, 1, 3, 4))
    return parts.reshape(x.shape)


def dense_block(conv, x, growth, layers):
    parts = [x]
    for _ in range(layers):
        parts.append(ops.clip(conv(ops.concat(parts, 1) if parts[1:] else x, growth), -3, 3))
    return x + ops.clip(conv(ops.concat(parts, 1), x.shape[1]), -3, 3)


LOCAL = {
    "DCR": lambda conv, x: depth_to_space(x, "DCR"),
    "CRD": lambda conv, x: depth_to_space(x, "CRD"),
    "space to depth": lambda conv, x: space_to_depth(x),
    "channel shuffle": lambda conv, x: channel_shuffle(x),
    "dense block": lambda conv, x: dense_block(conv, x, 8, 3),
}


@pytest.mark.long
@pytest.mark.parametrize("name", LOCAL)
def test_bands_go_through(device, name):
    def network(x):
        conv = Layers()
        return conv(LOCAL[name](conv, conv(x, 24)), 2)

    x = image(1, 2, 200, 20)
    one_layer = 24 * x[0, 0].nbytes
    program = devmem.compile(network, x, device=device, memory_limit=one_layer // 4)
    np.testing.assert_array_equal(program(x).numpy(), network(device.tensor(x)).numpy())


def test_bands_go_through_resizing_and_attention(cpu):
    def enlarged(x):
        conv = Layers()
        return conv(ops.resize(conv(x, 24), scales=(2, 2)), 2)

    def attended(x, memory):
        return ops.sum(ops.attention(ops.matmul(x, widening), memory, memory), -1)

    widening = image(2, 64) / 8
    for network, inputs, whole in [
        (enlarged, [image(1, 2, 200, 20)], 24 * 400 * 40 * 4),
        (attended, [image(1, 1, 2048, 2), image(1, 1, 40, 64)], 2048 * 64 * 4),
    ]:
        program = devmem.compile(network, *inputs, device=cpu, memory_limit=whole // 4)
        expected = network(*map(cpu.tensor, inputs)).numpy()
        np.testing.assert_allclose(program(*inputs).numpy(), expected, atol=1e-3)


def test_a_tight_limit_takes_winograd_from_narrow_layers(cpu):
    weights = image(24, 24, 3, 3)

    def network(x):
        for _ in range(5):
            x = ops.conv2d(x, weights, pads=1)
        return x

    x = devmem.Spec((1, 24, 200, 20))
    program = devmem.compile(network, x, device=cpu, memory_limit=x.nbytes // 6)
    assert program.memory.pool_bytes <= x.nbytes // 6


def test_residual_blocks_take_half_of_their_bound_by_default(cpu):
    first, weights = image(32, 3, 3, 3), image(32, 32, 3, 3)

    def network(x):
        x = ops.conv2d(x, first, pads=1)
        for _ in range(3):
            x = x + ops.conv2d(ops.conv2d(x, weights, pads=1), weights, pads=1)
        return ops.sum(ops.conv2d(x, weights, pads=1, strides=2), (2, 3))

    x = devmem.Spec((1, 3, 112, 112))
    program = devmem.compile(network, x, device=cpu)
    assert program.memory.pool_bytes <= program.trace(x).peak_bytes() // 2


def test_a_dense_block_copies_nothing(cpu):
    def network(x):
        conv = Layers()
        return dense_block(conv, conv(x, 16), 8, 4)

    launches = devmem.compile(network, image(1, 2, 8, 8), device=cpu).schedule().launches
    assert not [x.operator for x in launches if x.operator.startswith("concat")]


def test_a_join_that_another_continues_keeps_its_values(cpu):
    def joins(a, b, c):
        first = ops.concat([a * 2, b], 1)
        return first, ops.concat([a, b], 0), ops.concat([a, b, c], 0), ops.concat([a, b, c], 1)

    a, b, c = image(3, 2, 4)
    expected = np.hstack([a * 2, b]), np.vstack([a, b]), np.vstack([a, b, c]), np.hstack([a, b, c])
    results = devmem.compile(joins, a, b, c, device=cpu)(a, b, c)
    for result, array in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), array)
