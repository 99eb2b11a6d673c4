"""Bands, results in place and joined views make a pool smaller, and change no result."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, Program, Tensor, ops
from devmem.errors import LimitTooSmall
from devmem_conformance import case, check
from devmem_conformance.cases._common import Array, sample
from devmem_conformance.cases._products import correlation

Layer = Callable[[Tensor, Tensor], Tensor]


def _smallest_limit(function: Callable[..., Tensor], x: Array, device: Device) -> int:
    try:
        devmem.compile(function, x, device=device, memory_limit=0)
    except LimitTooSmall as error:
        return error.smallest
    return 0


def _limited(function: Callable[..., Tensor], x: Array, device: Device, limit: int) -> Program:
    program = devmem.compile(function, x, device=device, memory_limit=limit)
    check.that(program.memory.pool_bytes <= limit, f"the pool exceeds the limit of {limit:,}")
    return program


def _random_graph(rng: Generator, layers: list[Layer], depth: int) -> Callable[[Tensor], Tensor]:
    """Each layer takes one of the last two values, and any earlier one."""
    choices = [(rng.integers(len(layers)), rng.integers(2), rng.random()) for _ in range(depth)]

    def graph(x: Tensor) -> Tensor:
        values = [x, x + x]
        for layer, back, skip in choices:
            values.append(layers[layer](values[-1 - back], values[int(skip * len(values))]))
        return values[-1] + values[-2]

    return graph


def _check_random_graphs(
    device: Device, rng: Generator, x: Array, layers: list[Layer], graphs: int
) -> None:
    """The smallest limit runs as users run it, and a random one under guards."""
    banded = 0
    with device.reopen(guarded=True) as guarded:
        for _ in range(graphs):
            graph = _random_graph(rng, layers, depth=7)
            expected = graph(device.tensor(x)).numpy()
            smallest = _smallest_limit(graph, x, device)
            largest = devmem.compile(graph, x, device=device).memory.pool_bytes
            banded += smallest < largest
            between = int(rng.integers(smallest, max(smallest, largest) + 1))
            for where, limit in ((device, smallest), (guarded, between)):
                result = _limited(graph, x, where, limit)(x).numpy()
                check.exact(result, expected, f"the result in {limit:,} bytes")
    check.that(banded > 0, "no graph could be made smaller")


@case()
def random_networks_under_limits_equal_eager_calls(device: Device, rng: Generator) -> None:
    """Small whole numbers keep every sum exact, in whatever order it is taken."""
    wide, narrow = (
        rng.integers(-1, 2, shape).astype("f4") for shape in ((4, 4, 3, 3), (4, 8, 1, 1))
    )
    layers: list[Layer] = [
        lambda a, b: ops.clip(ops.conv2d(a, wide, pads=1, layout="nhwc") + b, -9, 9),
        lambda a, b: ops.clip(ops.conv2d(ops.concat([a, b], 3), narrow, layout="nhwc"), -9, 9),
        lambda a, b: ops.max_pool(a, 3, strides=1, pads=1, layout="nhwc") - b,
    ]
    _check_random_graphs(device, rng, rng.integers(-3, 4, (2, 37, 6, 4)).astype("f4"), layers, 2)


@case()
def one_executable_in_bands_serves_a_range_of_sizes(device: Device, rng: Generator) -> None:
    """The limit is less than one temporary of the largest input."""
    full, depthwise = (
        rng.integers(-1, 2, shape).astype("f4") for shape in ((4, 4, 3, 3), (4, 1, 3, 3))
    )

    def network(x: Tensor) -> Tensor:
        y = ops.clip(ops.conv2d(x, full, pads=1), -9, 9)
        z = ops.conv2d(ops.resize(y, scales=(2, 2)), depthwise, pads=1, strides=2, groups=4)
        return ops.max_pool(z + y, 3, strides=1, pads=1)

    largest, limit = devmem.Spec((1, 4, range(3, 301), range(3, 41)), "float32"), 180_000
    program = devmem.compile(network, largest, device=device, memory_limit=limit)
    planned = len(program.executables())
    for size in (300, 40), (3, 3), (300, 3), (3, 40), (101, 17), (299, 39):
        x = rng.integers(-3, 4, (1, 4, *size)).astype("f4")
        check.exact(program(x), network(device.tensor(x)).numpy(), f"the result for {size}")
        check.that(program.memory.pool_bytes <= limit, f"the pool for {size} exceeds the limit")
    check.that(0 < planned == len(program.executables()), "a size was planned apart")


@case()
def random_filters_under_limits_equal_eager_calls(device: Device, rng: Generator) -> None:
    layers: list[Layer] = [
        lambda a, _: ops.gaussian5x5(a),
        lambda a, b: a + b,
        lambda a, _: ops.scale(ops.scale(a, (101, 50)), (a.shape[0], a.shape[1])),
    ]
    _check_random_graphs(device, rng, sample(rng, (301, 131), "uint8"), layers, 3)


@case(limit={"none": None, "tight": 150_000})
def wide_3x3_convolutions_match_their_definition(
    device: Device, rng: Generator, limit: int | None
) -> None:
    """With constant weights they take Winograd's algorithm, if the pool has room."""
    x, w, bias = sample(rng, (1, 32, 45, 26)), sample(rng, (33, 32, 3, 3)), sample(rng, 33)
    program = devmem.compile(
        lambda x: ops.conv2d(x, w, bias, pads=1), x, device=device, memory_limit=limit
    )
    check.dot(program(x), *correlation(x, w, bias, pads=(1, 1, 1, 1)))


@case()
def parts_are_written_into_the_tensor_that_joins_them(device: Device, rng: Generator) -> None:
    def join(x: Tensor) -> Tensor:
        return ops.concat([x + 1, ops.concat([x * 2, x * 3], 1)], 1)

    x = sample(rng, (5, 12), "int32")
    program = devmem.compile(join, x, device=device)
    check.equal(program.memory.pool_bytes, 0, "the bytes of temporaries")
    check.exact(program(x), np.concatenate([x + 1, x * 2, x * 3], 1))
