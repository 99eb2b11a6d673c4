"""Random graphs whose layers change the sizes. Small whole numbers keep every sum exact."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

from devmem import Tensor, ops

CHANNELS = 4
Layer = Callable[[Tensor, Tensor], Tensor]
"""Takes two tensors (N, C, H, W), whose heights and widths may differ."""


def _weights(*shape: int) -> Any:
    return np.random.default_rng(shape).integers(-1, 2, shape).astype("f4")


def _overlap(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a[..., : b.shape[2], : b.shape[3]], b[..., : a.shape[2], : a.shape[3]]


def _counting(a: Tensor, axis: int) -> Tensor:
    return ops.arange(a.shape[axis], dtype="float32", device=a.device)


def _shuffled(a: Tensor, _: Tensor) -> Tensor:
    batch, channels, height, width = a.shape
    tokens = ops.transpose(a, (0, 2, 3, 1)).reshape(batch, height * width, channels)
    return ops.transpose(tokens @ _weights(4, 4), (0, 2, 1)).reshape(batch, channels, width, height)


def _branching(a: Tensor, b: Tensor) -> Tensor:
    return a + 1 if a.shape[2] > b.shape[3] or a.shape[3] % 3 == 0 else b - 1


LAYERS: dict[str, Layer] = {
    "subtract": lambda a, b: ops.subtract(*_overlap(a, b)),
    "join rows": lambda a, b: ops.concat([a[..., : b.shape[3]], b[..., : a.shape[3]]], 2),
    "join channels": lambda a, b: ops.conv2d(ops.concat(_overlap(a, b), 1), _weights(4, 8, 1, 1)),
    "crop": lambda a, _: a[:, :, 1:, :-2],
    "window": lambda a, _: a[:, :, 3:20, -9:],
    "stride": lambda a, _: a[:, ::-1, ::2, ::-3],
    "transpose": lambda a, _: ops.transpose(a, (0, 1, 3, 2)),
    "shuffle": _shuffled,
    "pad": lambda a, _: ops.pad(a, [(0, 0), (0, 0), (2, 1), (0, 3)], value=1),
    "pad to even": lambda a, _: ops.pad(a, [(0, 0), (0, 0), (0, a.shape[2] % 2), (0, 0)]),
    "tile": lambda a, _: ops.tile(a, (1, 2)),
    "sum rows": lambda a, b: a - ops.sum(b, (2, 3), keepdims=True) % 5,
    "maximum": lambda a, _: a - ops.max(a, 3, keepdims=True),
    "sum batch": lambda a, _: a + ops.sum(a, 0),
    "cumsum": lambda a, _: ops.cumsum(a, 2, exclusive=True, reverse=True) % 7,
    "positions": lambda a, b: (a + _counting(a, 3) - _counting(a, 2)[:, None] + b.shape[2]) % 5,
    "gather": lambda a, _: ops.gather(a, ops.cast(_counting(a, 2) * 3 % a.shape[2], "int32"), 2),
    "sort": lambda a, _: ops.sort(a, 3),
    "products": lambda a, _: a @ ops.transpose(a[:, :, :6], (0, 1, 3, 2)) % 9,
    "conv": lambda a, _: ops.conv2d(a, _weights(4, 4, 3, 3), pads=1),
    "conv strided": lambda a, _: ops.conv2d(a, _weights(4, 4, 3, 2), strides=2, pads=1),
    "depthwise": lambda a, _: ops.conv2d(a, _weights(4, 1, 3, 3), pads=1, groups=4),
    "transposed": lambda a, _: ops.conv_transpose2d(a, _weights(4, 4, 2, 1), strides=(2, 1)),
    "pool": lambda a, _: ops.max_pool(a, 2, strides=2, ceil_mode=True, pads=1),
    "enlarge": lambda a, _: ops.resize(a, scales=(2, 1.3)),
    "resize": lambda a, b: ops.resize(a, b.shape[2:], coordinates="asymmetric") + b,
    "branch": _branching,
}


class RandomGraph:
    """Each layer takes one of the last two values, and any earlier one."""

    def __init__(self, rng: Generator, depth: int) -> None:
        self._steps = [
            (str(rng.choice([*LAYERS])), k - int(rng.random() < 0.2 < k), int(rng.integers(k + 1)))
            for k in range(depth)
        ]

    def __repr__(self) -> str:
        return ", ".join(f"{name}({a}, {b})" for name, a, b in self._steps)

    def __call__(self, x: Tensor) -> list[Tensor]:
        values = [x]
        for name, a, b in self._steps:
            y = LAYERS[name](values[a], values[b])
            values.append(ops.clip(y, -9, 9) if len(values) % 2 else y)
        return [values[-1], ops.sum(ops.clip(values[-2], -9, 9), 3)]
