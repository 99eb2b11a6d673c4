"""Functions that treat a size as any other integer stay right when it becomes a symbol."""

import collections
import copy
import dataclasses
import functools
import json
import math
import operator
import pickle
import statistics
import struct
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import devmem
import devmem_shaders as kl
from devmem import ops
from devmem.ops.general.resize import scaled_extent
from devmem_shaders.symbolic import size_of
from devmem_shaders.symbols import Symbols

TABLE = {n: n * n % 7 for n in range(20)}
Box = dataclasses.make_dataclass("Box", ["n"], frozen=True)


@functools.cache
def cached(n):
    return n % 3


def matched(n):
    match n:
        case 3:
            return 30
        case int(other) if other > 6:
            return other
    return 0


def counted_down(n):
    steps = 0
    while n > 1:
        n, steps = n // 2, steps + 1
    return steps


NUMBERS = {
    "range": lambda n: sum(range(n)),
    "range from": lambda n: range(2, 50, 3)[n] + len(range(n, 30)),
    "in a range": lambda n: n in range(3, 8, 2),
    "root": lambda n: 1 / math.sqrt(n),
    "powers": lambda n: n**-0.5 + 2**n + pow(n, 2, 5) + pow(3, n, 7),
    "floats": lambda n: n / 3 + n * 0.5 + 7.5 // n + (n < 4.5),
    "rounding": lambda n: round(n, -1) + math.ceil(n / 4) + math.floor(n) + math.trunc(n),
    "math": lambda n: math.gcd(n, 12) + math.comb(n, 2) + math.isqrt(n) + math.log2(n),
    "bits": lambda n: (n << 1) + (n & 3) + (40 >> n) + n.bit_length() + (~n ^ 5),
    "divmod": lambda n: operator.sub(*divmod(-n, 4)) + 17 % -n + abs(5 - n),
    "extremes": lambda n: min(n, 5) + max(n, 4) + sorted([6, n, 3])[1],
    "branch": lambda n: 1 if n % 2 else 2 if n > 5 else 3,
    "match": matched,
    "while": counted_down,
    "truth": lambda n: (n - 3 and 5) + (not n - 4) + bool(n - 5),
    "dict": lambda n: TABLE[n] + {3: 1, 7: 2}.get(n, 0) + len({n, 3, 4}),
    "list": lambda n: [*range(20)][n] + len([0] * n) + len("abcdefg"[:n]) + [3, 4, 5].count(n),
    "cache": cached,
    "counter": lambda n: collections.Counter([n, 3, 4])[n],
    "strings": lambda n: len(f"{n:03d}{n}" + str(n) + "%d" % n) + int(repr(n)[-1]),  # noqa: UP031
    "json": lambda n: json.loads(json.dumps({"n": [n]}))["n"][0],
    "bytes": lambda n: struct.pack("b", n)[0] + len(bytes(n)) + n.to_bytes(2, "big")[1],
    "copies": lambda n: pickle.loads(pickle.dumps(n)) + copy.deepcopy(n) + copy.copy(n),
    "dataclass": lambda n: (Box(n) == Box(4)) + dataclasses.asdict(Box(n))["n"],
    "fractions": lambda n: float(Fraction(n, 3) + Fraction(1, 2) * n) + float(Decimal(n) / 4),
    "statistics": lambda n: statistics.mean([n, 3]),
    "type": lambda n: 1 if type(n) is int else 2,
    "instance": lambda n: isinstance(n, int) + isinstance(n, float) + np.isscalar(n),
    "numpy scalars": lambda n: np.float32(n) + np.sqrt(n) + np.int64(2) * n + np.prod((n, 2)),
    "numpy arrays": lambda n: np.arange(n).sum() + np.ones((n, 2)).size + np.array([n, 1]).max(),
    "numpy indices": lambda n: np.arange(30)[n] + np.arange(30)[:n].size + (np.arange(3) * n)[2],
    "numpy dtype": lambda n: (np.float32(0.1) * n).itemsize + (np.uint8([100]) * n)[0],
}


@devmem.kernel
def reversed_plus(out: kl.Buffer, x: kl.Buffer, constant: int, given: kl.Int, part: kl.Float):
    row, column = kl.position()
    value = x[x.shape[0] - 1 - row, column] + sum(range(constant))
    out[row, column] = value + given.cast(kl.f32) + part


def launched(x):
    out, n = x.device.empty(x.shape), x.shape[0]
    reversed_plus(out, x, n, n + 1, n, grid=x.shape)
    return out


def with_a_closure(x):
    n = x.shape[0]

    @devmem.kernel
    def add(out: kl.Buffer, x: kl.Buffer):
        row, column = kl.position()
        out[row, column] = x[n - 1 - row, column] + n

    out = x.device.empty(x.shape)
    add(out, x, grid=x.shape)
    return out


TENSORS = {
    "len": lambda x: x * len(x),
    "rows": lambda x: functools.reduce(operator.add, [x[k] for k in range(x.shape[0])]),
    "iteration": lambda x: ops.stack([*x][::-1]),
    "table": lambda x: x + np.linspace(0, 1, x.shape[0], dtype="f4")[:, None],
    "mask": lambda x: np.tri(x.shape[0], dtype="f4") @ x,
    "array slice": lambda x: x + np.arange(60, dtype="f4").reshape(20, 3)[: x.shape[0]],
    "new tensor": lambda x: x + x.device.tensor([[x.shape[0], 1, x.size]], "float32"),
    "zeros": lambda x: ops.concat([x, np.zeros(x.shape, "f4")]),
    "shape as array": lambda x: x.reshape(np.array(x.shape)[::-1]),
    "shape compared": lambda x: x + (x.shape == (4, 3)) + (x.shape in {(5, 3), (7, 3)}),
    "indices": lambda x: ops.gather(x, [x.shape[0] - 1, 0]),
    "sections": lambda x: ops.split(x, x.shape[0])[-1],
    "options": lambda x: ops.softmax(x, beta=x.shape[0]) + ops.leaky_relu(x, 1 / x.shape[0]),
    "window": lambda x: ops.max_pool(x[None, None], (x.shape[0], 1)),
    "exponent": lambda x: ops.abs(x / 4) ** x.shape[0],
    "halves": lambda x: ops.cast(ops.cast(x, "float16") + x.shape[0], "float32"),
    "kernel": launched,
    "closure": with_a_closure,
}


def plus(number):
    return lambda x: x + float(y) if isinstance(y := number(x.shape[0]), np.generic) else x + y


def calls(device, function):
    program = devmem.compile(function, devmem.Spec((6, 3)), device=device)
    for n in (6, 7, 3, 4, 12, 5, 1, 7, 2):
        x = np.random.default_rng(n).integers(-4, 5, (n, 3)).astype("f4")
        yield program(x), x


@pytest.mark.parametrize("name", NUMBERS)
def test_a_size_is_an_integer(cpu, name):
    for found, x in calls(cpu, plus(NUMBERS[name])):
        np.testing.assert_allclose(found.numpy(), x + np.float32(NUMBERS[name](len(x))), 1e-6)


@pytest.mark.parametrize("name", TENSORS)
def test_sizes_in_tensors_and_kernels(cpu, name):
    for found, x in calls(cpu, TENSORS[name]):
        np.testing.assert_allclose(found.numpy(), TENSORS[name](cpu.tensor(x)).numpy(), 1e-5, 1e-6)


def test_asking_for_other_types_pins_nothing(cpu):
    def mean(x):
        return ops.sum(x[1:], 0) / x.shape[0] if type(x) is devmem.Tensor else None

    program = devmem.compile(mean, devmem.Spec((range(2, 900), 3)), device=cpu)
    assert program(np.ones((8, 3), "f4")).numpy().tolist() == [7 / 8] * 3


@pytest.mark.parametrize("scale", [0.7, 1 / 3, 0.1, 1.1, 2.3, 0.75, 1e-3])
def test_a_scaled_size_rounds_as_f32_does(scale):
    symbols = Symbols()
    size = scaled_extent(size_of(symbols, symbols.symbol("n", 640)), scale)
    for n in (*range(1, 300), *range(1000, 3_000_000, 29_990)):
        found = symbols.with_examples([n]).example(size.polynomial)
        assert found == int(np.float32(n) * np.float32(scale))


def test_sizes_among_the_results_are_plain_numbers(cpu):
    def described(x):
        return {"sum": x + 1, "shape": x.shape, "text": f"{x.shape[0]} rows", x.shape[0]: None}

    for found, x in calls(cpu, described):
        assert (found["shape"], found["text"]) == (x.shape, f"{len(x)} rows")
        assert type(found["shape"][0]) is int
        assert found[len(x)] is None
