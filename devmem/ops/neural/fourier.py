"""Fourier transforms, as matrix products.

A short transform is one product. A long one is split by a factor of its length (Cooley and Tukey),
or becomes a convolution of a length that can be split (Bluestein). Inside, signals are (rows,
parts, length): one real part, or a real and an imaginary one.
"""

from math import isqrt, prod

import numpy as np

import devmem_shaders as kl
from devmem.errors import InvalidArgument, ShapeError
from devmem.launch.assignment import assign, dense, sweep_of
from devmem.launch.expression import Expression
from devmem.launch.layout import (
    broadcast,
    expanded,
    narrowed,
    permuted,
    picked,
    resized,
    swapped,
    view,
)
from devmem.launch.operator import operator
from devmem.launch.primitives import empty, launch
from devmem.memory.tensor import Tensor
from devmem.ops.checks import (
    FLOATS,
    TensorLike,
    axis_of,
    check_shape,
    check_tensor,
    integer,
    ranks_from,
)
from devmem.ops.general.elementwise import cast_to
from devmem.ops.neural.linear import matrix_product
from devmem_shaders.kernels import fourier as kernels
from devmem_shaders.sizes import same, smaller, varies

_F32 = np.dtype("float32")
_MOST_ENTRIES = 170_000
"""Of the matrix of a whole transform. Up to here, the passes between products cost more."""
_LARGEST_FACTOR = 32
_LONGEST_LEAF = 64
_LONGEST_UNSPLIT = 256
_LONGEST = 1 << 28


def dft(
    x: Tensor,
    length: int | None = None,
    axis: int = -2,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    """The Fourier transform along an axis, which is first cut or padded with zeros to `length`.

    The last axis holds a real part, or a real and an imaginary one. A `onesided` transform of real
    values gives the first length // 2 + 1 bins, and its `inverse` makes real values of those.
    """
    check_tensor("dft: x", x, rank=ranks_from(2), dtypes=FLOATS)
    axis, real_result = axis_of("dft", axis, x.ndim), bool(inverse and onesided)
    if axis == x.ndim - 1:
        raise InvalidArgument("dft: the last axis holds the parts of complex numbers.")
    _check_parts("dft", x, (2,) if real_result else (1,) if onesided else (1, 2))
    if length is None:
        length = 2 * (x.shape[axis] - 1) if real_result else x.shape[axis]
    length = integer("dft: the length", length, least=1, most=_LONGEST)
    return fourier(x, length, axis, bool(inverse), bool(onesided))


def stft(
    x: Tensor,
    step: int,
    window: TensorLike | None = None,
    length: int | None = None,
    *,
    onesided: bool = True,
) -> Tensor:
    """The `dft` of frames that start `step` apart, each times the window: (N, frames, bins, 2).

    x is (N, samples), or (N, samples, parts). A frame is as long as the window, `length` or x.
    """
    check_tensor("stft: x", x, rank=(2, 3), dtypes=FLOATS)
    if x.ndim == 3:
        _check_parts("stft", x, (1, 2))
    if window is not None:
        check_tensor("stft: the window", window, rank=1, dtypes=[x.dtype])
    if length is None:
        length = x.shape[1] if window is None else window.shape[0]
    length = integer("stft: the length", length, least=1, most=_LONGEST)
    if window is not None:
        check_shape("stft: the window", window, (length,))
    if x.shape[1] < length:
        raise ShapeError(f"stft: a frame of {length} does not fit {x.shape[1]} samples.")
    step = integer("stft: step", step, least=1)
    return short_time_fourier(x, window, length, step, bool(onesided))  # type: ignore[arg-type]


def _check_parts(name: str, x: Tensor, allowed: tuple[int, ...]) -> None:
    if x.shape[-1] not in allowed:
        kinds = " or ".join(f"{n} for {'real' if n == 1 else 'complex'} values" for n in allowed)
        raise ShapeError(f"{name}: the last extent of {x.shape} must be {kinds}.")


@operator
def fourier(x: Tensor, length: int, axis: int, inverse: bool, onesided: bool) -> Tensor:
    order = [*(k for k in range(x.ndim - 1) if k != axis), axis, x.ndim - 1]
    signals, half = permuted(x, order), length // 2 + 1
    scale = None
    if inverse:
        scale = empty((length,), _F32)
        launch(kernels.inverse_weights, (length,), scale, length, onesided)
        signals = _fitted(signals, -2, smaller(signals.shape[-2], half)) if onesided else signals
    bins = half if onesided and not inverse else length
    parts = 1 if inverse and onesided else 2
    signals = _fitted(signals, -2, length)
    spectra = _spectra(signals, scale, 1 if inverse else -1, bins, parts)
    return permuted(spectra, [order.index(k) for k in range(x.ndim)])


@operator
def short_time_fourier(
    x: Tensor, window: Tensor | None, length: int, step: int, onesided: bool
) -> Tensor:
    x = dense(x if x.ndim == 3 else expanded(x, [2]))
    batch, samples, parts = x.shape
    shape = batch, (samples - length) // step + 1, length, parts
    frames = view(x, shape, (x.strides[0], step * parts, parts, 1))
    return _spectra(frames, window, -1, length // 2 + 1 if onesided else length, 2)


def _spectra(x: Tensor, scale: Tensor | None, sign: int, bins: int, wanted: int) -> Tensor:
    """The first `bins` and `wanted` parts of the transform of x (..., n, parts) times scale (n)."""
    *rows, n, parts = x.shape
    scale = None if scale is None else cast_to(scale, _F32)
    if not varies(n) and n * parts * bins * wanted <= _MOST_ENTRIES:
        matrix = narrowed(permuted(_roots(parts, n, bins, n, sign), (1, 0, 3, 2)), 3, range(wanted))
        matrix = matrix if scale is None else matrix * expanded(scale, (1, 2, 3))
        signals = cast_to(x, _F32).reshape(*rows, n * parts)
        flat = _product(signals, matrix.reshape(n * parts, bins * wanted), x.dtype)
        return flat.reshape(*rows, bins, wanted)
    planes = empty((*rows, parts, n), _F32)
    source = Expression.of(swapped(x))
    assign(planes, source if scale is None else source.then("multiply", scale))
    spectra = _transform(planes.reshape(prod(rows), parts, n), sign)
    kept = swapped(narrowed(_fitted(spectra, 2, bins), 1, range(wanted)))
    out = empty((*rows, bins, wanted), x.dtype)
    assign(out.reshape(kept.shape), kept)
    return out


def _transform(x: Tensor, sign: int) -> Tensor:
    rows, parts, n = x.shape
    if varies(n):
        return _by_convolution(x, sign)
    factor = max(k for k in range(1, min(isqrt(n), _LARGEST_FACTOR) + 1) if n % k == 0)
    if n <= (_LONGEST_LEAF if factor > 1 else _LONGEST_UNSPLIT):
        matrix = _roots(parts, n, n, n, sign).reshape(parts * n, 2 * n)
        return _product(x.reshape(rows, parts * n), matrix).reshape(rows, 2, n)
    if factor == 1:
        return _by_convolution(x, sign)
    rest = n // factor
    matrix = permuted(_roots(parts, factor, factor, factor, sign), (3, 2, 0, 1))
    matrix = matrix.reshape(2 * factor, parts * factor)
    columns = _product(matrix, x.reshape(rows, parts * factor, rest))
    turned = _times(columns.reshape(rows, factor, 2, rest), _roots(1, factor, rest, n, sign))
    spectra = _transform(turned.reshape(rows * factor, 2, rest), sign)
    return permuted(spectra.reshape(rows, factor, 2, rest), (0, 2, 3, 1)).reshape(rows, 2, n)


def _by_convolution(x: Tensor, sign: int) -> Tensor:
    """Since 2jk = j**2 + k**2 - (k - j)**2. Where n varies, each doubling needs an executable."""
    n, size = x.shape[-1], _LONGEST_LEAF
    while size < 2 * n - 1:
        size *= 2
    chirp, against = (picked(_roots(1, 1, n, 2 * n, s, True), 0, 0) for s in (sign, -sign))
    response = _fitted(against, 2, size)
    mirrored = view(response, (1, 2, n - 1), (*response.strides[:2], -1), size - 1)
    assign(mirrored, view(against, mirrored.shape, against.strides, 1))
    signals = _transform(_fitted(_times(x, chirp), 2, size), -1)
    convolved = _transform(_times(signals, _transform(response, -1) / size), 1)
    return _times(_fitted(convolved, 2, n), chirp)


def _roots(parts: int, rows: int, columns: int, n: int, sign: int, squares: bool = False) -> Tensor:
    out = empty((parts, rows, 2, columns), _F32)
    launch(kernels.roots_of_unity, (parts, rows, columns), kl.general(out), n, sign, squares)
    return out


def _product(a: Tensor, b: Tensor, dtype: np.dtype = _F32) -> Tensor:
    return matrix_product(a, b, None, False, False, Expression.result(dtype))


def _times(a: Tensor, b: Tensor) -> Tensor:
    """The complex product of a (..., parts, n) and b, which broadcasts to (..., 2, n)."""
    out = empty(resized(a.shape, a.ndim - 2, 2), _F32)
    order = [a.ndim - 2, *range(a.ndim - 2), a.ndim - 1]
    views = [permuted(each, order) for each in (out, a, broadcast(b, out.shape))]
    grid, sweep = sweep_of([picked(each, 0, 0) for each in views])
    launch(kernels.multiply_complex, grid, *map(kl.shaped, views), sweep)
    return out


def _fitted(x: Tensor, axis: int, extent: int) -> Tensor:
    """Cut to this extent, or padded with zeros."""
    axis %= x.ndim
    kept = smaller(x.shape[axis], extent)
    x = view(x, resized(x.shape, axis, kept), x.strides)
    if same(kept, extent):
        return x
    out = empty(resized(x.shape, axis, extent), x.dtype)
    assign(view(out, x.shape, out.strides), x)
    rest = resized(x.shape, axis, extent - kept)
    assign(
        view(out, rest, out.strides, kept * out.strides[axis]), Expression.number("", 0, x.dtype)
    )
    return out
