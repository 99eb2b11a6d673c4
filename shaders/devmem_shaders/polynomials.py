"""Polynomials with whole coefficients, in a normal form, so that equal ones compare equal.

SymPy takes longer to import than a small model takes to compile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache, reduce
from math import gcd

Monomial = tuple[int, ...]
"""The numbers of its variables, from high to low, each as often as its power."""
Polynomial = tuple[tuple[Monomial, int], ...]
"""Terms and their coefficients, from the leading term to the constant."""


def constant(number: int) -> Polynomial:
    return (((), number),) if number else ()


def variable(number: int) -> Polynomial:
    return (((number,), 1),)


def collected(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return tuple(sorted((term for term in sums.items() if term[1]), reverse=True))


@lru_cache(1024)
def add(a: Polynomial, b: Polynomial, times: int = 1) -> Polynomial:
    """a + times * b"""
    return collected([*a, *((monomial, times * k) for monomial, k in b)])


@lru_cache(1024)
def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    return collected((tuple(sorted(m + n, reverse=True)), j * k) for m, j in a for n, k in b)


def exact_quotient(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """None if b does not divide a."""
    quotient: Polynomial = ()
    while a:
        (monomial, coefficient), (leading, divisor) = a[0], b[0]
        if coefficient % divisor or any(monomial.count(x) < leading.count(x) for x in leading):
            return None
        rest = list(monomial)
        for x in leading:
            rest.remove(x)
        term = ((tuple(rest), coefficient // divisor),)
        quotient, a = add(quotient, term), add(a, multiply(term, b), -1)
    return quotient


def split_constant(a: Polynomial) -> tuple[Polynomial, int]:
    return (a[:-1], a[-1][1]) if a and not a[-1][0] else (a, 0)


def split_variable(a: Polynomial, number: int) -> tuple[Polynomial, Polynomial]:
    """p and q, such that a is p times the variable, plus q."""
    having = tuple(term for term in a if number in term[0])
    return exact_quotient(having, variable(number)) or (), add(a, having, -1)


def split_factor(a: Polynomial) -> tuple[Polynomial, int]:
    """It without the common divisor of its coefficients, and that divisor."""
    factor = gcd(*(k for _, k in a)) or 1
    return tuple((monomial, k // factor) for monomial, k in a), factor


def variables(a: Polynomial) -> set[int]:
    return {x for monomial, _ in a for x in monomial}


def substituted(a: Polynomial, replace: Callable[[int], Polynomial]) -> Polynomial:
    products = (reduce(multiply, map(replace, monomial), constant(k)) for monomial, k in a)
    return collected(term for product in products for term in product)
