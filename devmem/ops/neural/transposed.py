"""Transposed convolution, as one ordinary convolution for each phase of the stride."""

from fractions import Fraction
from math import gcd, prod
from typing import NamedTuple

from devmem.errors import LimitExceeded, ShapeError
from devmem.launch.assignment import assign
from devmem.launch.expression import Expression
from devmem.launch.layout import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Indices,
    broadcast,
    narrowed,
    permuted,
    picked,
    split,
)
from devmem.launch.operator import operator
from devmem.launch.primitives import affords, empty, new_result, target
from devmem.launch.reads import Reads, Use, slide_of
from devmem.launch.traits import Arguments, Halving, ignoring, layer
from devmem.memory.tensor import Tensor
from devmem.ops.checks import (
    FLOATS,
    TensorLike,
    check_bias,
    check_tensor,
    integer,
    integers,
    slides_of,
)
from devmem.ops.general.geometry import Pair
from devmem.ops.general.views import reshape
from devmem.ops.neural.grouped import correlate_groups
from devmem_shaders.kernels.window import Slide, Window
from devmem_shaders.sizes import at_most, ceil_divide

_MOST_PHASES = 1 << 12


def conv_transpose2d(
    x: Tensor,
    w: TensorLike,
    bias: TensorLike | None = None,
    *,
    strides: Pair = 1,
    pads: Pair = 0,
    output_padding: Pair = 0,
    dilations: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Each pixel of x (N, C, H, W) adds its multiple of w (C, M / groups, kh, kw) to the result.

    `pads` are cropped from the result, and `output_padding` is added at its bottom and right.
    """
    name = "conv_transpose2d"
    check_tensor(f"{name}: x", x, rank=4, dtypes=FLOATS)
    check_tensor(f"{name}: w", w, rank=4, dtypes=[x.dtype])
    groups = integer(f"{name}: groups", groups, least=1)
    if w.shape[0] != x.shape[1] or w.shape[0] % groups:
        raise ShapeError(
            f"{name}: weights of shape {w.shape} in {groups} groups do not fit x of {x.shape}."
        )
    check_bias(name, bias, x.dtype, (w.shape[1] * groups,))
    window = Window(*slides_of(name, 2, w.shape[2:], strides, pads, dilations))
    extra = integers(f"{name}: output_padding", output_padding, 2, least=0)
    size = tuple(
        (n - 1) * slide.stride + slide.span - slide.before - slide.after + more
        for n, slide, more in zip(x.shape[2:], window, extra, strict=True)
    )
    if any(n < 1 for n in (*size, *x.shape[2:])):
        raise ShapeError(f"{name}: nothing is left of the shape {x.shape} with pads {pads}.")
    if window.y.stride * window.x.stride > _MOST_PHASES:
        raise LimitExceeded(f"{name}: the product of the strides is at most {_MOST_PHASES:,}.")
    return spread(x, w, bias, window, groups, size)  # type: ignore[arg-type]


class _Phase(NamedTuple):
    """Outputs a stride apart along one axis, which all use the same taps."""

    first: int
    outputs: int
    taps: range
    slide: Slide


def _phases(slide: Slide, extent: int, size: int) -> list[_Phase]:
    """Input i reaches output i * stride + tap * dilation - before."""
    phases, common = [], gcd(slide.stride, slide.dilation)
    overhang = int(size - extent * slide.stride)  # the same for every extent
    for phase in range(slide.stride):
        more, shift = ceil_divide(overhang - phase, slide.stride), phase + slide.before
        taps = [k for k in range(slide.size) if (shift - k * slide.dilation) % slide.stride == 0]
        if not taps:
            phases.append(_Phase(phase, extent + more, range(0), Slide()))
            continue
        plain = Slide(len(taps), dilation=slide.dilation // common if len(taps) > 1 else 1)
        start = (shift - taps[-1] * slide.dilation) // slide.stride
        padded = plain._replace(before=-start, after=start + more + plain.span - 1)
        backwards = range(taps[-1], -1, -slide.stride // common)
        phases.append(_Phase(phase, extent + more, backwards, padded))
    return phases


def _are_few(filters: Tensor, window: Window) -> bool:
    """Whether the filters leave most of a vector empty, and all phases have one window."""
    groups, *_, count = filters.shape
    alike = all(slide.dilation == 1 and slide.size % slide.stride == 0 for slide in window)
    few = groups == 1 and 2 * count <= target().lanes() and window.y.stride * window.x.stride > 1
    return alike and few and target().serial


def _all_phases(x: Tensor, filters: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    """The result before it is cropped, as (batch, y, x, phase of y, phase of x, filters)."""
    (down, across), (depth, count) = window, filters.shape[3:]
    taps = down.size // down.stride, across.size // across.stride
    phases = down.stride, across.stride, count
    by_phase = split(split(filters, 2, taps[1]), 1, taps[0])
    for axis, number in zip((1, 3), taps, strict=True):
        by_phase = narrowed(by_phase, axis, range(number)[::-1])
    merged = reshape(permuted(by_phase, (0, 1, 3, 5, 2, 4, 6)), (1, *taps, depth, prod(phases)))
    bias = None if bias is None else reshape(broadcast(bias, phases), (prod(phases),))
    plain = Window(*(Slide(n, before=n - 1, after=n - 1) for n in taps))
    size = plain.y.outputs(x.shape[1]), plain.x.outputs(x.shape[2])
    sums = empty((x.shape[0], *size, prod(phases)), "float32")
    correlate_groups([sums], Expression.result(sums.dtype), x, merged, bias, plain)
    return split(split(sums, 3, down.stride), 4, across.stride)


def _one_phase(sums: Tensor, window: Window, *phases: _Phase) -> Tensor:
    for axis, slide, phase in zip((1, 2), window, phases, strict=True):
        start, number = divmod(phase.first + slide.before, slide.stride)
        sums = picked(narrowed(sums, axis, Indices(start, phase.outputs)), 3, number)
    return sums


def _halving(arguments: Arguments) -> Halving:
    x, weights, bias = (arguments[name] for name in ("x", "weights", "bias"))
    return layer(x, weights, bias, lambda _: weights.shape[1] * arguments["groups"])


def _reads_of_transposed_window(use: Use) -> Reads:
    slide = slide_of(use)
    stride = Fraction(1, slide.stride)
    return Reads(use.axis, (slide.before - slide.span + 1) * stride, slide.before * stride, stride)


@operator(
    reads=_reads_of_transposed_window,
    halving=_halving,
    without_sizes=ignoring("size"),
    epilogue="epilogue",
)
def spread(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    size: tuple[int, ...],
    epilogue: Expression | None = None,
) -> Tensor:
    epilogue = epilogue or Expression.result(x.dtype)
    out = new_result((x.shape[0], *size, weights.shape[1] * groups), epilogue.dtype)
    result = permuted(out, CHANNELS_FIRST)
    x, *views = (permuted(each, CHANNELS_LAST) for each in (x, *epilogue.views(result)))
    filters = permuted(split(weights, 0, groups), (0, 3, 4, 1, 2))

    def part(tensor: Tensor, axis: int, phase: _Phase) -> Tensor:
        return narrowed(tensor, axis, Indices(phase.first, phase.outputs, window[axis - 1].stride))

    reach = [
        (n - 1) * s.stride + s.span - s.before for n, s in zip(x.shape[1:3], window, strict=True)
    ]
    shares_window = _are_few(filters, window) and all(map(at_most, size, reach))
    together = None
    if shares_window and affords(4 * out.size):
        together = _all_phases(x, filters, bias, window)
    for down in _phases(window.y, x.shape[1], size[0]):
        for across in _phases(window.x, x.shape[2], size[1]):
            to = [part(part(each, 1, down), 2, across) for each in views]
            if together is not None:
                sums = Expression.of(_one_phase(together, window, down, across))
                assign(to[0], epilogue.with_tensors(to[1:]).inline(None, sums))
            elif down.taps and across.taps:
                taps = narrowed(narrowed(filters, 1, down.taps), 2, across.taps)
                correlate_groups(to, epilogue, x, taps, bias, Window(down.slide, across.slide))
            else:
                alone = Expression.number("", 0, x.dtype) if bias is None else Expression.of(bias)
                assign(to[0], epilogue.with_tensors(to[1:]).inline(None, alone))
    return result
