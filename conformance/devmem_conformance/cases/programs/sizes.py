"""One program serves many sizes, with the results that each size has alone."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, Program, Spec, Tensor, ops
from devmem.errors import LimitTooSmall, ShapeError
from devmem_conformance import case, check, imaging
from devmem_conformance.cases._common import Array, sample
from devmem_conformance.cases._neural import layer_norm, log_softmax, windows
from devmem_conformance.cases._products import correlation
from devmem_conformance.cases.programs._graphs import CHANNELS, RandomGraph


@contextmanager
def _compiles_at_most(count: int) -> Iterator[None]:
    """The logger "devmem" reports each compile during a call."""
    logger, handler = logging.getLogger("devmem"), BufferingHandler(1000)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
    messages = [record.getMessage() for record in handler.buffer]
    check.that(len(messages) <= count, f"more than {count} compiles: {messages}")


@case(quick=True)
def attention_serves_a_range_of_lengths(device: Device, rng: Generator) -> None:
    places, w = sample(rng, (70, 8)), sample(rng, (8, 24)) / 3

    def attend(x: Tensor) -> Tensor:
        steps = ops.arange(x.shape[0])
        q, k, v = ops.split((x + ops.gather(places, steps)) @ w, 3, 1)
        scores = ops.where(steps[:, None] >= steps, q @ ops.transpose(k), -math.inf)
        return ops.mean(ops.layer_norm(ops.softmax(scores) @ v), 0)

    program = devmem.compile(attend, Spec((range(2, 71), 8)), device=device)
    with _compiles_at_most(0):
        for length in (33, 2, 70, 3, 16, 64, 17):
            x = sample(rng, (length, 8))
            q, k, v = np.split((x + places[:length]).astype(float) @ w, 3, 1)
            scores = np.where(np.tri(length), q @ k.T, -np.inf)
            expected = layer_norm(np.exp(log_softmax(scores, 1)) @ v, 1).mean(0)
            check.close(program(x), expected, f"the result for {length} rows")


@case()
def a_network_generalises_at_its_second_shape(device: Device, rng: Generator) -> None:
    w = rng.integers(-2, 3, (5, 3, 3, 3)).astype("f4")

    def network(x: Tensor) -> Tensor:
        fine = ops.relu(ops.conv2d(x, w, pads=1))
        coarse = ops.resize(ops.max_pool(fine, 2, strides=2), scales=(2, 2))
        return ops.concat([fine[:, :, : coarse.shape[2], : coarse.shape[3]], coarse], 1)

    shapes = (2, 3, 9, 12), (3, 3, 20, 17), (2, 3, 2, 2), (5, 3, 33, 7), (2, 3, 4, 70)
    program = devmem.compile(network, Spec(shapes[0]), device=device)
    with _compiles_at_most(1):
        for shape in shapes:
            x = rng.integers(-3, 4, shape).astype("f4")
            fine = correlation(x, w, pads=(1, 1, 1, 1))[0].clip(0)
            coarse = windows(fine, 2, 2).max((4, 5)).repeat(2, 2).repeat(2, 3)
            expected = np.concatenate([fine[:, :, : shape[2] & -2, : shape[3] & -2], coarse], 1)
            check.exact(program(x), expected.astype("f4"), f"the result for {shape}")


@case()
def image_operators_serve_a_range_of_sizes(device: Device, rng: Generator) -> None:
    def pipeline(x: Tensor) -> list[Tensor]:
        blurred = ops.gaussian5x5(x)
        return [blurred, ops.canny(blurred, 20, 60), ops.scale(x, (49, 147))]

    program = devmem.compile(pipeline, Spec((range(8, 99),) * 2, "uint8"), device=device)
    with _compiles_at_most(0):
        for shape in ((8, 8), (98, 49), (31, 98), (64, 64), (9, 33)):
            x = sample(rng, shape, "uint8")
            blurred, edges, scaled = program(x)
            check.exact(blurred, imaging.gaussian5x5(x), f"the blur of {shape}")
            check.exact(edges, imaging.canny(blurred.numpy(), 20, 60), f"the edges of {shape}")
            check.within(scaled, imaging.scale(x, (49, 147)), 0.6, f"the resized {shape}")


def _outcome(function: Callable[[Any], Sequence[Tensor]], x: Any) -> list[Array] | None:
    """None if the shape does not fit."""
    try:
        return [result.numpy() for result in function(x)]
    except ShapeError:
        return None


def compare_with_eager_calls(program: Program, graph: RandomGraph, x: Array) -> None:
    what = f"{graph} on {x.shape}"
    found, expected = _outcome(program, x), _outcome(graph, program.device.tensor(x))
    check.equal(found is None, expected is None, f"whether {what} is refused")
    for pair in zip(found or (), expected or (), strict=True):
        check.exact(*pair, what)


def limited(graph: RandomGraph, largest: Spec, device: Device, share: float) -> tuple[Program, int]:
    """A program within this share of its usual pool, or as near as it can get, and its limit."""
    limit = int(share * devmem.compile(graph, largest, device=device).memory.pool_bytes)
    try:
        return devmem.compile(graph, largest, device=device, memory_limit=limit), limit
    except LimitTooSmall as error:
        limit = error.smallest
    return devmem.compile(graph, largest, device=device, memory_limit=limit), limit


def _check_random_graph(device: Device, rng: Generator, share: float) -> None:
    graph = RandomGraph(rng, 3)
    program, limit = limited(graph, Spec((3, CHANNELS, 40, 40)), device, share)
    shapes: list[Any] = [(3, CHANNELS, *rng.integers(2, 41, 2)) for _ in range(3)]
    for shape in (*shapes, (3, CHANNELS, 1, 7), (3, CHANNELS, 5, 0)):
        compare_with_eager_calls(program, graph, rng.integers(-3, 4, shape).astype("f4"))
        check.that(program.memory.pool_bytes <= limit, f"the pool exceeds the limit of {limit:,}")


@case()
def random_graphs_at_random_sizes_equal_eager_calls(device: Device, rng: Generator) -> None:
    _check_random_graph(device, rng, share=rng.uniform(0.5, 2))


@case()
def guards_pass_random_graphs_at_random_sizes(device: Device, rng: Generator) -> None:
    with device.reopen(guarded=True) as guarded:
        _check_random_graph(guarded, rng, share=rng.uniform(0.3, 1))


@case()
def sizes_that_disagree_are_named(device: Device, rng: Generator) -> None:
    def masked(tokens: Tensor, mask: Tensor) -> Tensor:
        return ops.sum(tokens * mask[:, :, None], 1)

    program = devmem.compile(masked, Spec((2, 5, 3)), Spec((2, 5)), device=device)
    for length in (5, 9, 4):
        tokens, mask = sample(rng, (2, length, 3)), sample(rng, (2, length))
        with check.raises(ShapeError, "axis 1 of input tokens.* axis 1 of input mask"):
            program(tokens, mask[:, 1:])
        check.close(program(tokens, mask), np.einsum("ntc,nt->nc", tokens, mask))
