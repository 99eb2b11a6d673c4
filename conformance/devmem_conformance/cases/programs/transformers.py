"""What transformers spell out step by step is fused, and means what the steps mean."""

from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, Tensor, ops
from devmem_conformance import case, check
from devmem_conformance.cases import _attention as reference
from devmem_conformance.cases._common import sample
from devmem_conformance.cases._products import matrix_product

_LOWEST = float(np.finfo(np.float32).min)


def _spelled_out(hide: float, guard: bool, q: Tensor, k: Tensor, v: Tensor, seen: Tensor) -> Tensor:
    """As exporters write it. The inputs have their heads after their positions."""

    def repeated(x: Tensor) -> Tensor:
        batch, length, heads, depth = x.shape
        x = ops.transpose(x, (0, 2, 1, 3)).reshape(batch, heads, 1, length, depth)
        x = ops.broadcast_to(x, (batch, heads, 2, length, depth))
        return x.reshape(batch, 2 * heads, length, depth)

    keys = ops.transpose(repeated(k), (0, 1, 3, 2)) * 0.5
    weights = ops.softmax(ops.transpose(q, (0, 2, 1, 3)) * 0.5 @ keys + ops.where(seen, 0.0, hide))
    weights = ops.where(ops.isnan(weights), 0, weights) if guard else weights
    return ops.transpose(weights @ repeated(v), (0, 2, 1, 3))


@case(
    spelling={
        "guarded": (-np.inf, True),
        "unguarded": (-np.inf, False),
        "lowest": (_LOWEST, False),
    },
    quick="first",
)
def attention_needs_no_scores(device: Device, rng: Generator, spelling: Any) -> None:
    q, (k, v) = sample(rng, (2, 33, 4, 8)), sample(rng, (2, 2, 200, 2, 8))
    seen = sample(rng, (2, 1, 33, 200), "bool") & (np.arange(200) < 100)
    seen[:, :, [2, 32]] = False
    q[0, 5, 0, 0], q[0, 32, 1, 0], k[1, 7, 0, 3], v[0, 190, 1, 4] = np.inf, np.nan, np.inf, -np.inf
    hide, guard = spelling
    program = devmem.compile(partial(_spelled_out, hide, guard), q, k, v, seen, device=device)
    heads = [x.transpose(0, 2, 1, 3) for x in (q, k, v)]
    with np.errstate(invalid="ignore"):
        weights = reference.softmax(reference.products(*heads[:2]) / 4 + np.where(seen, 0, hide))
    expected = reference.weighted(np.nan_to_num(weights) if guard else weights, heads[2])
    check.dot(program(q, k, v, seen).numpy().transpose(0, 2, 1, 3), *expected)
    check.that(program.memory.pool_bytes < weights.size * 4 // 8, "the scores are stored")


@case()
def attention_may_regroup_its_scores(device: Device, rng: Generator) -> None:
    """Windows of an image, with a bias for each head and a mask for each window."""
    q, k, v = sample(rng, (3, 6 * 2, 49, 4))
    bias, mask = sample(rng, (2, 49, 49)), sample(rng, (3, 1, 49, 49))

    def windows(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = (q @ ops.transpose(k, (0, 2, 1)) / 2).reshape(6, 2, 49, 49) + bias
        return ops.softmax((scores.reshape(2, 3, 2, 49, 49) + mask).reshape(12, 49, 49)) @ v

    scores = reference.products(q, k).reshape(2, 3, 2, 49, 49) / 2 + bias + mask
    program = devmem.compile(windows, q, k, v, device=device)
    check.dot(program(q, k, v), *reference.attention(scores.reshape(12, 49, 49), v))
    fits = device.target.bindings > 4
    check.that(program.memory.pool_bytes < scores.size or not fits, "the scores are stored")


@case()
def norm_and_rotation_need_one_temporary(device: Device, rng: Generator) -> None:
    x, scale, angles = sample(rng, (3, 50, 32)), sample(rng, 32), sample(rng, (50, 16))
    cos, sin = (np.tile(each, 2) for each in (np.cos(angles), np.sin(angles)))

    def layer(x: Tensor) -> Tensor:
        x = x * (1 / ops.sqrt(ops.mean(x**2, -1, keepdims=True) + 0.01)) * scale
        return x * cos + ops.concat([-x[..., 16:], x[..., :16]], -1) * sin

    program = devmem.compile(layer, x, device=device)
    normed = x / np.sqrt(np.mean(x**2, -1, np.float64, keepdims=True) + 0.01) * scale
    check.close(program(x), reference.rotated(normed, cos[:, :16], sin[:, :16]))
    check.that(program.memory.pool_bytes < x.nbytes * 1.25, "the steps are not fused")


@case()
def projections_of_one_input_keep_their_biases(device: Device, rng: Generator) -> None:
    x = sample(rng, (2, 5, 12))
    weights: Any = [sample(rng, (12, n)) for n in (16, 8, 8)]
    biases: Any = sample(rng, 16), 0.0, sample(rng, 8)

    def heads(x: Tensor) -> list[Tensor]:
        q, k, v = x @ weights[0] + biases[0], x @ weights[1], biases[2] + x @ weights[2]
        return [each.reshape(2, 5, -1, 4) for each in (q, k, v)]

    for result, w, bias in zip(
        devmem.compile(heads, x, device=device)(x), weights, biases, strict=True
    ):
        check.dot(result.reshape(2, 5, -1), *matrix_product(x, w, bias))


@case(
    weights={
        # The bits that are kept, the last weight, and whether 16 bits hold them all.
        "bf16": (0xFFFF0000, 2.0**100, True),
        "f16": (0xFFFFE000, 3 * 2.0**-24, True),
        "too small for f16": (0xFFFFE000, 3 * 2.0**-25, False),
        "too large for f16": (0xFFFFE000, 65536.0, False),
        "one bit more": (0xFFFF0000, 1 + 2.0**-23, False),
    }
)
def weights_shrink_only_without_loss(device: Device, rng: Generator, weights: Any) -> None:
    bits, last, exact = weights
    w = (sample(rng, (250, 264), "float16").astype("f4").view("u4") & bits).view("f4")
    w[-1, -1], x, bias = last, np.eye(2, 264, 262, np.float32), sample(rng, 250)
    bias[-1] = 0
    program = devmem.compile(lambda x: ops.fully_connected(x, w, bias), x, device=device)
    check.exact(program(x), w.T[-2:] + bias)
    shrinks = exact and device.target.serial
    check.equal(program.memory.constant_bytes < 0.6 * w.nbytes, shrinks, "whether weights shrink")


@case(
    scales={"bf16": (0xFFFF0000, True), "f16": (0xFFFFE000, True), "f32": (0xFFFFF000, False)},
)
def scales_shrink_only_without_loss(device: Device, rng: Generator, scales: Any) -> None:
    bits, exact = scales
    w = rng.integers(0, 256, (128, 7 * 16), np.uint8)
    factors = (rng.uniform(1, 2, (128, 7)).astype("f4").view("u4") & bits).view("f4")
    real = (np.stack([w & 15, w >> 4], -1).reshape(128, -1) - 8.0) * factors.repeat(32, 1)
    x = np.eye(224, dtype=np.float32)[5::32]
    program = devmem.compile(lambda x: ops.block_matmul(x, w, factors), x, device=device)
    check.exact(program(x), real.T[5::32].astype("f4"))
    shrunk = program.memory.constant_bytes < w.nbytes + factors.nbytes
    check.equal(shrunk, exact and device.target.serial, "whether scales shrink")
