"""The tables of resizing, as kernels fill them, against NumPy's doubles, bit for bit."""

import operator as python

import numpy as np
import pytest

import devmem
import devmem_shaders as kl
from devmem.launch.operator import operator
from devmem.ops.general.blends import VaryingTable
from devmem_shaders.kernels import blends, doubles

OPERATIONS = python.add, python.sub, python.mul, python.truediv


def operands(count):
    """Short mantissas give ties, and neighbouring numbers cancel."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-(2**53), 2**53, (2, count)) >> rng.integers(0, 53, (2, count))
    a, b = a * 2.0 ** rng.integers(-70, 10, count), b * 2.0 ** rng.integers(-70, 10, count)
    b[::7] = np.nextafter(-a[::7], 0.5)
    a[::11] = 0
    return a, np.where(abs(b) < 1e-100, 1, b)


def parts(x):
    fraction, exponent = np.frexp(x)
    return np.stack([fraction * 2**53, np.where(x, exponent - 53, -(2**20))]).astype(np.int64)


@devmem.kernel
def calculate(out, a, b):
    k = kl.index()
    x, y = (doubles.Double(each[0, k], each[1, k].cast(kl.i32)) for each in (a, b))
    for row, result in enumerate([*(f(x, y) for f in OPERATIONS), doubles.single(x)]):
        out[row, 0, k], out[row, 1, k] = result.mantissa, result.exponent.cast(kl.i64)


def test_doubles_round_as_the_hosts_do(device):
    a, b = operands(50_000)
    out = device.empty((5, 2, len(a)), "int64")
    calculate(out, device.tensor(parts(a)), device.tensor(parts(b)), grid=len(a))
    mantissas, exponents = out.numpy().transpose(1, 0, 2)
    expected = [*(f(a, b) for f in OPERATIONS), a.astype(np.float32)]
    np.testing.assert_array_equal(np.ldexp(mantissas.astype(float), exponents), expected)


def places(coordinates, scale=None):
    def make(extent, size):
        return blends.Places(coordinates, extent, size, size, extent, scale, (0.1, 1.2), True)

    return make


FLOATS = places("half_pixel", 0.7)
TABLES = {
    "nearest": (lambda n, m: blends.Nearest(n, m, True), 0, 0),
    "linear": (lambda n, m: blends.Linear(n, m, True, "reflect101"), 2, 8),
    "linear f32": (lambda n, m: blends.Linear(n, m, False, "constant"), 2, None),
    "area": (lambda n, m: blends.Area(n, m, 3), 3, 23),
    "growing area": (blends.GrowingArea, 2, 12),
    "rounded": (lambda *n: blends.Rounded(FLOATS(*n), "round_prefer_floor"), 0, None),
    "rounded exactly": (lambda *n: blends.Rounded(places("half_pixel")(*n), "ceil"), 0, None),
    "inside": (lambda *n: blends.Inside(places("tf_crop_and_resize", 1.0)(*n)), 0, None),
    "triangle": (
        lambda *n: blends.Filtered(places("pytorch_half_pixel")(*n), 3, None, None, False),
        6,
        None,
    ),
    "cubic": (
        lambda *n: blends.Filtered(places("half_pixel_symmetric", 1.3)(*n), 2, 1.0, -0.75, True),
        4,
        None,
    ),
}


@operator
def tabulated(anchor, table, bits):
    return table.on_device(3, bits, 4)


SLOW = "area", "growing area", "linear f32", "inside", "cubic"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.long] * (x in SLOW)) for x in TABLES]
)
def test_a_kernel_fills_the_hosts_table(device, name):
    formula, taps, bits = TABLES[name]
    rng = np.random.default_rng(1)
    sizes = [(3, 1), (3, 3), (49, 147), (98, 49), (1000, 768), *rng.integers(3, 900, (8, 2))]
    for extent, size in sizes:
        table = VaryingTable(formula(int(extent), int(size)), int(size), taps, None)
        found = tabulated(device.empty(0), table, bits).numpy()
        expected = table.on_host().columns(3, bits, 4)
        negative_zero = np.iinfo(np.int32).min
        np.testing.assert_array_equal(found, np.where(expected == negative_zero, 0, expected))
