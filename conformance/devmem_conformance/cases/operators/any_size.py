"""Products, convolutions and pools whose one trace serves every size of their input."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, Tensor, ops
from devmem_conformance import case, check
from devmem_conformance.cases import _neural as neural
from devmem_conformance.cases._common import Array, sample
from devmem_conformance.cases._products import correlation, matrix_product

_SIZES = (2, 18, 47), (3, 29, 23), (2, 2, 2), (5, 5, 3), (2, 3, 15), (2, 9, 70)
"""Batch, height and width."""


class _Layer(NamedTuple):
    function: Callable[[Tensor], Tensor]
    reference: Callable[[Array], tuple[Array, Array]]
    """It also gives the sum of the terms' magnitudes."""
    channels: int
    dtype: str = "float32"


def _convolution(
    rng: Generator, shape: tuple[int, ...], dtype: str = "float32", **options: Any
) -> _Layer:
    w, bias = sample(rng, shape, dtype), sample(rng, shape[:1], dtype)
    function = partial(ops.conv2d, w=w, bias=bias, **options)
    reference = partial(correlation, w=w, bias=bias, **options)
    return _Layer(function, reference, shape[1] * options.get("groups", 1), dtype)


def _transposed(rng: Generator) -> _Layer:
    w, bias = sample(rng, (6, 3, 3, 2)), sample(rng, 3)
    options: dict[str, Any] = {"strides": (2, 2), "pads": (1, 1, 1, 0)}

    def reference(x: Array) -> tuple[Array, Array]:
        magnitude = neural.conv_transpose2d(abs(x), abs(w), abs(bias), **options)
        return neural.conv_transpose2d(x, w, bias, **options), magnitude

    return _Layer(partial(ops.conv_transpose2d, w=w, bias=bias, **options), reference, 6)


def _pool(rng: Generator) -> _Layer:
    def reference(x: Array) -> tuple[Array, Array]:
        return neural.windows(x, 3, 2, 1, fill=-np.inf).max((4, 5)), np.zeros(())

    return _Layer(partial(ops.max_pool, size=3, strides=2, pads=1), reference, 5)


def _quantized(rng: Generator, groups: int) -> _Layer:
    w = sample(rng, (6, 6 // groups, 3, 3), "int8")
    options: dict[str, Any] = {"pads": (1, 1, 1, 1), "groups": groups}

    def function(x: Tensor) -> Tensor:
        return ops.cast(ops.quantized_conv2d(x, w, 7, -2, **options), "float32")

    def reference(x: Array) -> tuple[Array, Array]:
        return correlation(x - 7.0, w + 2.0, **options)[0], np.zeros(())

    return _Layer(function, reference, 6, "uint8")


_SAME: dict[str, Any] = {"pads": (1, 1, 1, 1)}
_LAYERS: dict[str, Callable[[Generator], _Layer]] = {
    "shallow": partial(_convolution, shape=(7, 3, 3, 5), strides=(1, 2), pads=(1, 3, 1, 2)),
    "deep": partial(_convolution, shape=(3, 70, 3, 2), strides=(2, 1), **_SAME),
    "pointwise halves": partial(_convolution, shape=(3, 21, 1, 1), dtype="float16"),
    "Winograd": partial(_convolution, shape=(33, 34, 3, 3), **_SAME),
    "depthwise": partial(_convolution, shape=(5, 1, 3, 3), groups=5, **_SAME),
    "transposed": _transposed,
    "pool": _pool,
    "bytes": partial(_quantized, groups=1),
    "depthwise bytes": partial(_quantized, groups=6),
}


def _runs(
    device: Device, function: Callable[..., Any], inputs: Sequence[Sequence[Array]]
) -> Iterator[Any]:
    """The first shapes are only compiled for. After the second, none may need a trace."""
    traces: list[None] = []

    def counted(*tensors: Tensor) -> Any:
        traces.append(None)
        return function(*tensors)

    program = devmem.compile(counted, *inputs[0], device=device)
    for number, arrays in enumerate(inputs[1:]):
        before = len(traces)
        yield program(*arrays)
        check.that(number == 0 or len(traces) == before, f"{arrays[0].shape} was traced again")


def _check_layer(device: Device, rng: Generator, layer: _Layer, layout: str) -> None:
    order = (0, 2, 3, 1) if layout == "nhwc" else (0, 1, 2, 3)
    images = [sample(rng, (n, layer.channels, *size), layer.dtype) for n, *size in _SIZES]
    results = _runs(
        device,
        lambda x: layer.function(ops.transpose(x, np.argsort(order).tolist())),
        [[x.transpose(order).copy()] for x in images],
    )
    for result, x in zip(results, images[1:], strict=True):
        check.dot(result, *layer.reference(x), f"the result for {x.shape}")


@case(layer=_LAYERS)
def windows_over_channels_last(device: Device, rng: Generator, layer: Any) -> None:
    _check_layer(device, rng, layer(rng), "nhwc")


@case(layer={name: _LAYERS[name] for name in ("depthwise", "pool")})
def windows_over_planes(device: Device, rng: Generator, layer: Any) -> None:
    _check_layer(device, rng, layer(rng), "nchw")


@case()
def padding_that_depends_on_the_size(device: Device, rng: Generator) -> None:
    """As ONNX's SAME: a stride of 2 takes one pad before an odd extent, and none before an even."""
    full, depthwise = sample(rng, (5, 5, 3, 3)), sample(rng, (5, 1, 3, 3))

    def both(convolve: Callable[..., Any], x: Any) -> list[Any]:
        options = {"strides": (2, 2), "pads": (x.shape[2] % 2, x.shape[3] % 2, 1, 1)}
        return [convolve(x, full, **options), convolve(x, depthwise, groups=5, **options)]

    images = [sample(rng, (n, 5, *size)) for n, *size in _SIZES]
    runs = _runs(device, partial(both, ops.conv2d), [[x] for x in images])
    for results, x in zip(runs, images[1:], strict=True):
        for result, expected in zip(results, both(correlation, x), strict=True):
            check.dot(result, *expected)


@case()
def products_of_any_rows_depth_and_columns(device: Device, rng: Generator) -> None:
    w = sample(rng, (24, 64))

    def function(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = q @ ops.transpose(k, (0, 2, 1))
        return q @ w, scores, scores @ ops.tile(k[..., :16], (1, 1, 2))

    lengths = (43, 9), (64, 61), (2, 2), (5, 17), (15, 32), (100, 3)
    inputs = [[sample(rng, (3, n, 24)) for n in pair] for pair in lengths]
    for (projected, scores, mixed), (q, k) in zip(
        _runs(device, function, inputs), inputs[1:], strict=True
    ):
        check.dot(projected, *matrix_product(q, w))
        check.dot(scores, *matrix_product(q, k.swapaxes(1, 2)))
        check.dot(mixed, *matrix_product(scores.numpy(), np.tile(k[..., :16], 2)))
