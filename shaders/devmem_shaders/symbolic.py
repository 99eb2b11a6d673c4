"""`Size`: an integer that stands for every value which passes the same tests as its example."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from devmem_shaders import polynomials as p
from devmem_shaders.polynomials import Polynomial
from devmem_shaders.symbols import Symbols

_WHOLE = (int, np.integer)
_NUMERIC = (int, float, complex, np.generic, np.ndarray)


def size_of(symbols: Symbols, polynomial: Polynomial) -> Any:
    """A plain int, if nothing in it varies."""
    varying, offset = p.split_constant(polynomial)
    return Size(symbols, polynomial) if varying else offset


def operands(a: Any, b: Any) -> tuple[Symbols, Polynomial, Polynomial]:
    """One of them is a Size. One that was kept from a finished trace counts as its example."""
    sizes = [x for x in (a, b) if type(x) is Size]
    symbols = sizes[-1].symbols if sizes[-1].symbols.recording else sizes[0].symbols
    left, right = (
        x.polynomial if type(x) is Size and x.symbols is symbols else p.constant(int(x))
        for x in (a, b)
    )
    return symbols, left, right


def _divided(symbols: Symbols, a: Polynomial, b: Polynomial) -> Polynomial:
    if symbols.example(b) and (exact := p.exact_quotient(a, b)) is not None:
        return exact  # with no condition, so that `reshape(n, -1)` also serves n = 0
    if symbols.is_not_negative(p.add(b, p.constant(-1))):
        return symbols.quotient(a, b)
    if symbols.is_zero(b):
        raise ZeroDivisionError("integer division or modulo by zero")
    return symbols.quotient(p.add((), a, -1), p.add((), b, -1))


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda size, *args: function(int(size), *args)


def _binary(
    plain: Callable[[Any, Any], Any],
    symbolic: Callable[[Symbols, Polynomial, Polynomial], Polynomial | bool] | None = None,
) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    """The method, and its reflection."""

    def apply(a: Any, b: Any) -> Any:
        if symbolic and isinstance(a, _WHOLE) and isinstance(b, _WHOLE):
            symbols, left, right = operands(a, b)
            result = symbolic(symbols, left, right)
            return result if isinstance(result, bool) else size_of(symbols, result)
        if isinstance(a, _NUMERIC) and isinstance(b, _NUMERIC):
            return plain(*_pinned((a, b)))
        return NotImplemented

    return apply, lambda a, b: apply(b, a)


def _pinned(tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)(map(_pinned, tree))
    if type(tree) is dict:
        return {name: _pinned(item) for name, item in tree.items()}
    return int(tree) if type(tree) is Size else tree


class Size:
    """A comparison records its outcome as a condition. Any use of the number itself pins it.

    It does not derive from int, whose value `range` and NumPy would read unnoticed.
    """

    __slots__ = ("_polynomial", "_version", "example", "symbols")

    def __init__(self, symbols: Symbols, polynomial: Polynomial) -> None:
        self.symbols = symbols
        self.example = symbols.example(polynomial)
        self._polynomial, self._version = polynomial, symbols.version

    @property
    def polynomial(self) -> Polynomial:
        if self._version != self.symbols.version:
            self._polynomial = self.symbols.rewritten(self._polynomial)
            self._version = self.symbols.version
        return self._polynomial

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that a function which asks `isinstance(n, int)` takes its usual path."""
        return int

    def __index__(self) -> int:
        self.symbols.is_zero(p.add(self.polynomial, p.constant(-self.example)))
        return self.example

    def __bool__(self) -> bool:
        return not self.symbols.is_zero(self.polynomial)

    __add__, __radd__ = _binary(operator.add, lambda _, a, b: p.add(a, b))
    __sub__, __rsub__ = _binary(operator.sub, lambda _, a, b: p.add(a, b, -1))
    __mul__, __rmul__ = _binary(operator.mul, lambda _, a, b: p.multiply(a, b))
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv, _divided)
    __mod__, __rmod__ = _binary(
        operator.mod, lambda s, a, b: p.add(a, p.multiply(b, _divided(s, a, b)), -1)
    )
    __ge__, __le__ = _binary(operator.ge, lambda s, a, b: s.is_not_negative(p.add(a, b, -1)))
    __lt__, __gt__ = _binary(operator.lt, lambda s, a, b: not s.is_not_negative(p.add(a, b, -1)))
    __eq__: Any = _binary(operator.eq, lambda s, a, b: s.is_zero(p.add(a, b, -1)))[0]
    __ne__: Any = _binary(operator.ne, lambda s, a, b: not s.is_zero(p.add(a, b, -1)))[0]
    __divmod__, __rdivmod__ = (lambda a, b: (a // b, a % b)), (lambda b, a: (a // b, a % b))
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __pow__, __rpow__ = _binary(operator.pow)
    __lshift__, __rlshift__ = _binary(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return -self - 1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __pos__(self) -> Size:
        return self

    __floor__ = __ceil__ = __trunc__ = __copy__ = __pos__
    __int__, __float__, __round__ = __index__, _pinning(float), _pinning(round)
    __hash__ = _pinning(hash)

    def __format__(self, spec: str = "") -> str:
        if self.symbols.unshown is None:
            self.symbols.unshown = dict(self.symbols.conditions)
        return format(int(self), spec)

    __repr__ = __format__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return int, (int(self),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    # NumPy promotes a plain int in another way than an array of one.
    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*_pinned(args), **_pinned(kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return function(*_pinned(args), **_pinned(kwargs))
