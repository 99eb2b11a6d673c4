"""Attention is found in many spellings, means what its steps mean, and serves every length."""

import logging

import numpy as np
import pytest

import devmem
from devmem import Spec, ops
from devmem_conformance import check
from devmem_conformance.cases import _attention as reference


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def spelling(seed):
    """A function of q, k, v (batch, length, heads, depth) and flags (batch, 1, queries, keys)."""

    def attention(q, k, v, seen):
        rng = np.random.default_rng(seed)
        (batch, queries, heads, depth), (_, keys, key_heads, _) = q.shape, k.shape
        q, k, v = (ops.transpose(x, (0, 2, 1, 3)) for x in (q, k, v))

        def repeated(x):
            x, group = x[:, :, None], heads // key_heads
            shape = (batch, key_heads, group, keys, depth)
            x = ops.tile(x, (group, 1, 1)) if rng.integers(2) else ops.broadcast_to(x, shape)
            return x.reshape(batch, heads, keys, depth)

        def product(equation, a, b):
            if rng.integers(3) == 0:
                return ops.einsum(equation, a, b)
            b = ops.transpose(b, (0, 1, 3, 2)) if equation.endswith("k") else b
            if rng.integers(2):
                return a @ b
            left, right = (x.reshape(batch * heads, *x.shape[2:]) for x in (a, b))
            return (left @ right).reshape(batch, heads, queries, b.shape[-1])

        q, k = pick(rng, q, q * 0.5, 0.25 * q), repeated(pick(rng, k, k / 2))
        s = product("bhqd,bhkd->bhqk", q, pick(rng, k, k * 0.5))
        s = pick(rng, lambda: s, lambda: s / 3, lambda: ops.tanh(s / 5) * 5)()
        hide = pick(rng, -np.inf, -1e4, float(np.finfo(np.float32).min))
        order = ops.arange(keys, device=q.device) <= ops.arange(queries, device=q.device)[:, None]
        s = pick(
            rng,
            lambda: s,
            lambda: ops.where(seen, s, hide),
            lambda: s + ops.where(seen & order, 0.0, hide),
            lambda: ops.maximum(s + (1 - ops.cast(seen[:, :, :1], "float32")) * -1e4, hide),
        )()
        weights = ops.softmax(s, beta=pick(rng, 1.0, 0.5))
        weights = ops.where(ops.isnan(weights), 0, weights) if rng.integers(2) else weights
        return product("bhqk,bhkd->bhqd", weights, repeated(v))

    return attention


def inputs(rng, batch, queries, keys):
    q, (k, v) = normal(rng, batch, queries, 4, 8), normal(rng, 2, batch, keys, 2, 8)
    seen = rng.random((batch, 1, queries, keys)) < 0.7
    seen[-1, :, queries // 2] = False
    for x in (q, k, v):
        x.flat[rng.integers(x.size)] = pick(rng, 1, np.nan, np.inf, -np.inf)
    return q, k, v, seen


def kernels(program, *arrays):
    return {entry.kernel for entry in program.profile(*arrays).launches}


@pytest.mark.parametrize("seed", range(16))
def test_a_fused_program_equals_its_steps(cpu, seed):
    rng = np.random.default_rng(seed)
    arrays = inputs(rng, pick(rng, 1, 2), pick(rng, 1, 35), 70)
    program = devmem.compile(spelling(seed), *arrays, device=cpu)
    expected = spelling(seed)(*map(cpu.tensor, arrays)).numpy()
    # Beside a mask of -10,000, f32 keeps only three decimals of a score.
    np.testing.assert_allclose(program(*arrays).numpy(), expected, 1e-3, 1e-3)
    assert "attend_by_rows" in kernels(program, *arrays)
    assert "normalize_lines" not in kernels(program, *arrays)


def test_operands_may_have_their_positions_last(device):
    """As in detectors, whose queries, keys and values are an image's channels."""

    def attention(q, k, v):
        weights = ops.softmax(ops.transpose(q, (0, 2, 1)) @ k)
        return v @ ops.transpose(weights, (0, 2, 1))

    rng = np.random.default_rng(0)
    q, k, v = normal(rng, 2, 8, 33), normal(rng, 2, 8, 70), normal(rng, 2, 5, 70)
    program = devmem.compile(attention, q, k, v, device=device)
    check.dot(program(q, k, v).numpy().mT, *reference.attention(q.mT @ k.astype(float), v.mT))
    assert "normalize_lines" not in kernels(program, q, k, v)


def test_a_spelled_out_sum_over_no_keys_is_zero(device):
    def attention(q, k):
        return ops.softmax(q @ ops.transpose(k)) @ k

    program = devmem.compile(attention, Spec((41, 4)), Spec((range(9), 4)), device=device)
    q, k = normal(np.random.default_rng(0), 2, 41, 4)
    np.testing.assert_allclose(program(q, k[:1]).numpy(), k[[0] * 41], rtol=1e-6)
    np.testing.assert_array_equal(program(q, k[:0]).numpy(), np.zeros_like(q))


def test_a_layer_takes_few_launches(cpu):
    rng = np.random.default_rng(0)
    x, scale, (cos, sin) = normal(rng, 1, 3, 32), normal(rng, 32), normal(rng, 2, 3, 8)
    weights = [normal(rng, 32, 32) for _ in range(3)]

    def layer(x):
        x = scale * (x * ops.rsqrt(ops.mean(x * x, -1, keepdims=True) + 1e-5))
        q, k, v = (ops.transpose((x @ w).reshape(1, 3, 4, 8), (0, 2, 1, 3)) for w in weights)
        q = q * cos + ops.concat([-q[..., 4:], q[..., :4]], -1) * sin
        return ops.transpose(ops.softmax(q @ ops.transpose(k, (0, 1, 3, 2))) @ v, (0, 2, 1, 3))

    program = devmem.compile(layer, x, device=cpu)
    np.testing.assert_allclose(program(x).numpy(), layer(cpu.tensor(x)).numpy(), 1e-3, 1e-3)
    assert len(program.profile(x).launches) == 4  # the norm, a product, the rotation and attention


def test_weights_that_are_returned_are_stored(cpu):
    def both(x):
        weights = ops.softmax(x @ ops.transpose(x))
        return weights, weights @ x

    x = normal(np.random.default_rng(0), 20, 8)
    weights, result = devmem.compile(both, x, device=cpu)(x)
    np.testing.assert_allclose(result.numpy(), weights.numpy() @ x, 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("limits", "keys", "depth"),
    [({"max_binding": 1 << 16}, 3000, 8), ({"units": 64}, 700, 8), ({}, 9, 1500)],
)
def test_long_rows_and_idle_cores_change_only_the_schedule(cpu, limits, keys, depth):
    rng = np.random.default_rng(0)
    q, (k, v), mask = (
        normal(rng, 2, 40, depth),
        normal(rng, 2, 2, keys, depth),
        normal(rng, 40, keys),
    )
    with cpu.reopen(**limits) as device:
        result = ops.attention(device.tensor(q), k, v, mask).numpy()
    check.dot(result, *reference.attention(reference.products(q, k) / depth**0.5 + mask, v))


def test_one_executable_serves_all_lengths_in_linear_memory(cpu, caplog):
    w = np.random.default_rng(0).integers(0, 256, (16, 8), np.uint8)

    def layer(q, k):
        y = ops.attention(ops.rms_norm(q), k, k, causal=True)
        return ops.block_matmul(y, w, np.ones((16, 1), np.float32), block_size=16)

    lengths = range(2, 2000)
    program = devmem.compile(layer, Spec((4, lengths, 16)), Spec((2, lengths, 16)), device=cpu)
    rng, calls = np.random.default_rng(1), []
    with caplog.at_level(logging.INFO, "devmem"):
        for queries, keys in [(2, 900), (33, 33), (64, 5), (1500, 1500)]:
            arrays = normal(rng, 4, queries, 16), normal(rng, 2, keys, 16)
            calls.append((arrays, program(*arrays).numpy()))
    assert not caplog.records
    assert program.memory.pool_bytes < 3 * arrays[0].nbytes
    for arrays, result in calls:
        np.testing.assert_allclose(result, layer(*map(cpu.tensor, arrays)).numpy(), 1e-4, 1e-4)
