"""Products in pairs keep the error bound. Any processor can run them, if not as fast."""

import numpy as np
import pytest

import devmem
from devmem import ops


@pytest.fixture
def pairing(cpu):
    with cpu.reopen(separate_adders=True, vector_bytes=64, registers=32) as device:
        yield device


def compiled(device, function, x):
    program = devmem.compile(function, x, device=device)
    assert "product_in_pairs" in {launch.kernel.name for launch in program.schedule().launches}
    return program


def check(result, x, w, tolerance=1e-5):
    with np.errstate(invalid="ignore"):
        exact, mass = x.astype(float) @ w.astype(float), abs(x).astype(float) @ abs(w).astype(float)
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(result[~finite], exact[~finite])
    assert (abs(result[finite] - exact[finite]) <= tolerance * (1 + mass[finite])).all()


def awkward(rng, shape):
    """Matrices whose rows differ in scale, sign and sparseness."""
    normal, terms = rng.standard_normal(shape), np.arange(shape[1])
    yield from (normal * scale for scale in (1, 1e-20, 1e-6, 1e4, 1e15))
    yield 1e3 * np.maximum(normal, 0)
    yield 1e3 + normal
    yield np.full(shape, 33.3)
    yield normal * 10.0 ** rng.integers(-8, 9, (shape[0], 1))
    yield normal * np.exp(4 * rng.standard_normal(shape))
    yield 1e3 * normal * (rng.random(shape) < 0.02)
    yield 1e4 * abs(normal) * (terms % 2)
    yield 1e4 * abs(normal) * (1 - terms % 2)
    yield normal + 1e6 * (terms % (shape[1] // 3) == 0)
    for value in (np.inf, np.nan):
        yield np.where(rng.random(shape) < 1e-4, value, normal)


@pytest.mark.parametrize(("depth", "filters"), [(200, 128), (1600, 139)])
def test_pairs_keep_the_bound_on_awkward_data(pairing, depth, filters):
    rng = np.random.default_rng(depth)
    inputs = [x.astype(np.float32) for x in awkward(rng, (33, depth))]
    for w in (each.T.astype(np.float32) for each in awkward(rng, (filters, depth))):
        program = compiled(pairing, lambda x, w=w: x @ w, inputs[0])
        for x in inputs:
            check(program(x).numpy(), x, w)


def test_zeros_and_small_integers_come_out_exact(pairing):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-4, 5, shape).astype(np.float32) for shape in ((33, 200), (200, 128)))
    x[::3] = 0
    np.testing.assert_array_equal(compiled(pairing, lambda x: x @ w, x)(x).numpy(), x @ w)


def test_the_number_of_cores_changes_no_bit(pairing):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((33, 200), np.float32)
    w = rng.standard_normal((200, 128), np.float32) * np.linspace(0.1, 4, 128, dtype=np.float32)
    results = []
    for units in (1, 3):
        with pairing.reopen(units=units) as device:
            results.append(compiled(device, lambda x: x @ w, x)(x).numpy())
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3)])
def test_one_program_takes_any_number_of_rows(pairing, dtype, tolerance):
    rng = np.random.default_rng(0)
    w = rng.standard_normal((1024, 128)).astype(np.float16).astype(dtype)
    program = compiled(pairing, lambda x: x @ w, np.zeros((130, 1024), dtype))
    for rows in (130, 157, 1, 2, 3, 6, 7, 11, 19, 41):
        x = rng.standard_normal((rows, 1024)).astype(dtype)
        x[0, 0] = np.inf  # so that only later tiles take pairs
        check(program(x).numpy(), x, w, tolerance)


@pytest.mark.parametrize("depth", [20, 200])
def test_taps_over_padding_add_nothing(pairing, depth):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 9, 7, depth), np.float32)
    w, bias = rng.standard_normal((144, depth, 3, 3), np.float32), np.arange(144, dtype=np.float32)
    w[5, 0, 0, 0] = np.inf

    def convolve(x):
        return ops.conv2d(x, w, bias, strides=2, pads=1, layout="nhwc")

    exact = np.tile(bias.astype(float), (2, 5, 4, 1))
    for row, column, down, across in np.ndindex(5, 4, 3, 3):
        top, left = 2 * row - 1 + down, 2 * column - 1 + across
        if 0 <= top < 9 and 0 <= left < 7:
            exact[:, row, column] += x[:, top, left].astype(float) @ w[:, :, down, across].T
    np.testing.assert_allclose(compiled(pairing, convolve, x)(x).numpy(), exact, atol=3e-4)
