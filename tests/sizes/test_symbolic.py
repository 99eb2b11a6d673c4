"""Symbolic sizes against Python's integers."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from devmem.launch.numbering import Numbering
from devmem.runtime.arithmetic import Evaluator
from devmem_shaders.sizes import at_most, is_multiple, larger, same, smaller, varies
from devmem_shaders.symbolic import Size, size_of
from devmem_shaders.symbols import Symbols

OPERATIONS = {"//": operator.floordiv, "min": min, "max": max}
RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}


def sizes(*examples):
    symbols = Symbols()
    return symbols, *(size_of(symbols, symbols.symbol(f"s{k}", n)) for k, n in enumerate(examples))


def value(symbols, polynomial, point):
    def variable(number):
        x = symbols.variables[number]
        args = [value(symbols, arg, point) for arg in x.args]
        return OPERATIONS[x.op](*args) if args else point[number]

    return sum(k * math.prod(map(variable, monomial)) for monomial, k in polynomial)


def serves(symbols, point):
    try:
        return all(RELATIONS[r](value(symbols, a, point), 0) for a, r in symbols.conditions)
    except ZeroDivisionError:
        return False


def random_function(seed):
    def function(*values):
        rng, values = random.Random(seed), list(values)
        for _ in range(9):
            a, b, k = rng.choice(values), rng.choice(values), rng.randint(1, 6)
            steps = [
                lambda a, b, k: a + b - k,
                lambda a, b, k: a - k * b,
                lambda a, b, k: a * b,
                lambda a, b, k: (a + k // 2) // k,
                lambda a, b, k: a // -k,
                lambda a, b, k: a % k,
                lambda a, b, k: a // larger(b, 1),
                lambda a, b, k: smaller(a, b + k),
                lambda a, b, k: larger(a, k),
                lambda a, b, k: a if a < b else b + 1,
                lambda a, b, k: a + 1 if a == b else a,
                lambda a, b, k: a if a % k else b,
            ]
            values.append(rng.choice(steps)(a, b, k))
        return values

    return function


@pytest.mark.parametrize("seed", range(6))
def test_sizes_equal_integers_wherever_the_conditions_hold(seed):
    rng, served = random.Random(seed), 0
    for trial in range(40):
        function, examples = random_function(seed * 100 + trial), rng.choices(range(7), k=2)
        symbols, *inputs = sizes(*examples)
        results = function(*inputs)
        assert serves(symbols, examples)
        for point in itertools.product(range(9), repeat=2):
            if serves(symbols, point):
                served += 1
                found = [
                    value(symbols, x.polynomial, point) if type(x) is Size else x for x in results
                ]
                assert found == function(*point), (trial, point)
    assert served > 400


def test_the_arithmetic_of_layers_needs_no_condition():
    symbols, h, w = sizes(224, 224)
    assert same(((h + 1) // 2 + 1) // 2, (h + 3) // 4)
    assert is_multiple(h * w * 64, 4) and is_multiple(h * w, w) and not is_multiple(h, 2)
    assert at_most(h // 2, h) and at_most(h, (h + 3) // 4 * 4) and at_most(smaller(h, w), w)
    assert not same(h, w) and not at_most(h, w)
    assert not symbols.conditions


def test_an_equality_makes_two_sizes_the_same():
    _, past, new, mask = sizes(7, 2, 9)
    before = mask * 4
    assert past + new == mask
    assert same(before, 4 * past + 4 * new)


@pytest.mark.parametrize(
    "use",
    [
        range, float, hash, str, np.arange, np.zeros, np.sqrt, math.sqrt,
        lambda n: [0] * n,
        lambda n: f"{n:03}",
        lambda n: n in {1, 2},
        lambda n: 1 / n,
        lambda n: n.bit_length(),
        lambda n: np.array([n, 2]),
        lambda n: np.ones(2, np.float32) * n,
        lambda n: np.where([True, False], n, np.float32(1)),
    ],
)  # fmt: skip
def test_any_use_of_the_number_pins_it(use):
    _, n = sizes(5)
    assert isinstance(n, int)
    assert repr(use(n)) == repr(use(5))
    assert not varies(n)


def test_a_sum_of_many_sizes_becomes_arithmetic():
    symbols, *terms = sizes(*[5] * 600)
    numbering = Numbering(symbols, symbols.given)
    total = numbering.number(sum(terms))
    assert Evaluator(numbering.arithmetic([]))([*range(600)])[total.index] == sum(range(600))
