"""Weights of a few bits, in blocks."""

from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, Tensor, ops
from devmem_conformance import case, check
from devmem_conformance.cases._common import Array, sample
from devmem_conformance.cases._products import matrix_product


def _weights(
    rng: Generator, shape: tuple[int, int], bits: int, block: int, dtype: str, zero: str | None
) -> tuple[list[Any], Array]:
    """The bytes, the scales and the zero points, and the real matrix."""
    columns, depth = shape
    w = sample(rng, (columns, -(-depth * bits // 8)), "uint8")
    scales = sample(rng, (columns, -(-depth // block)), dtype)
    zeros = rng.uniform(0, 2**bits, scales.shape).astype(zero) if zero else None
    values = np.unpackbits(w, 1, depth * bits, "little").reshape(
        columns, depth, bits
    ) @ 2 ** np.arange(bits)
    own = np.arange(depth) // block
    centred = values - (2 ** (bits - 1) if zeros is None else zeros[:, own].astype(np.float64))
    return [w, scales, zeros], centred * scales[:, own].astype(np.float64)


_FORMATS = {
    # The rows of x; the weights' shape, bits, block, dtype and zero points.
    "4 bits": ((2, 7), (70, 96), 4, 32, "float32", None),
    "one row": ((), (37, 150), 4, 16, "float32", "uint8"),
    "8 bits": ((5,), (32, 384), 8, 128, "float16", "float16"),
    "2 bits": ((9,), (3, 70), 2, 64, "float32", "float32"),
}


@case(format=_FORMATS, quantize_x=[False, True], quick="first")
def block_matmul_dequantizes(device: Device, rng: Generator, format: Any, quantize_x: bool) -> None:
    rows, shape, bits, block, dtype, zero = format
    operands, real = _weights(rng, shape, bits, block, dtype, zero)
    x = sample(rng, (*rows, shape[1]), dtype)
    if quantize_x:  # multiples of a step that each block's largest value sets, so none is rounded
        x = np.clip(np.rint(x * 40), -127, 127)
        x[..., ::block] = -127
        x *= (
            2.0
            ** -rng.integers(4, 8, (*rows, shape[1] // block + 1)).repeat(block, -1)[
                ..., : shape[1]
            ]
        )
    options = {"bits": bits, "block_size": block, "quantize_x": quantize_x}
    check.dot(ops.block_matmul(device.tensor(x), *operands, **options), *matrix_product(x, real.T))


@case()
def rounded_inputs_stay_within_half_a_step(device: Device, rng: Generator) -> None:
    operands, real = _weights(rng, (70, 96), 4, 32, "float32", None)
    x = sample(rng, (2, 7, 96))
    x[0, 0], x[0, 1, 5] = 0, np.nan
    steps = abs(x).reshape(2, 7, 3, 32).max(-1).repeat(32, -1) / 127
    result = ops.block_matmul(device.tensor(x), *operands, quantize_x=True)
    check.within(result, x @ real.T, steps * 0.51 @ abs(real.T))


@case(format=_FORMATS | {"odd blocks": ((), (5, 23), 4, 3, "float32", "uint8")})
def dequantize_blocks_unpacks(device: Device, rng: Generator, format: Any) -> None:
    _, shape, bits, block, dtype, zero = format
    (w, *others), real = _weights(rng, shape, bits, block, dtype, zero)
    options = {"bits": bits, "block_size": block, "length": shape[1]}
    check.close(ops.dequantize_blocks(device.tensor(w), *others, **options), real)


@case()
def programs_keep_blocks_packed(device: Device, rng: Generator) -> None:
    """A table of embeddings that also scores the result."""
    (w, scales, zeros), real = _weights(rng, (512, 256), 4, 32, "float32", "uint8")
    tokens = np.array([[3, -1, 77]])

    def model(tokens: Tensor) -> Tensor:
        table = ops.dequantize_blocks(device.tensor(w), scales, zeros)
        return ops.gather(table, tokens) @ ops.transpose(table)

    program = devmem.compile(model, tokens, device=device)
    check.dot(program(tokens), *matrix_product(real[tokens], real.T))
    given = w.nbytes + scales.nbytes + zeros.nbytes
    check.that(program.memory.constant_bytes < 2.1 * given, "the weights are unpacked")
