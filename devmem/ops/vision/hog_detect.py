"""Detection by linear models of HOG descriptors, in sliding windows and over scales."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import devmem_shaders as kl
from devmem.errors import DtypeError, InvalidArgument
from devmem.launch.assignment import dense
from devmem.launch.operator import operator
from devmem.launch.primitives import constant, empty, launch
from devmem.memory.tensor import Tensor
from devmem.ops.checks import check_shape, check_tensor, integer, real
from devmem.ops.vision import detections
from devmem.ops.vision.detections import MAX_DISTANCE, Detections
from devmem.ops.vision.hog import fill_blocks, gradient_planes, padded, vector_width
from devmem.ops.vision.hog_geometry import HogGeometry, Size, check_geometry, flag
from devmem.ops.vision.images import border_of, check_image
from devmem.ops.vision.scaling import scale_in_256ths
from devmem_shaders.kernels.vision.hog import Scan, score_windows
from devmem_shaders.sizes import ceil_divide

_MOST_LEVELS = 256
_WIDEST_STEP = 4
"""Windows that are more blocks apart than this do not share a vector."""


class HogModel(NamedTuple):
    """A window's score is `weights` (f32, `geometry.length`) times its descriptor, plus `bias`."""

    geometry: HogGeometry
    weights: Any
    bias: float = 0.0


class _Level(NamedTuple):
    factor: float
    size: Size
    models: list[int]
    """Those whose window fits."""


@operator
def hog_detect(
    x: Tensor,
    models: HogModel | Sequence[HogModel],
    threshold: float = 0.0,
    window_stride: Size | None = None,
    *,
    nms: bool = False,
    min_distance: float = 1.0,
    scale_step: float | None = None,
    levels: int = 64,
    border: str = "reflect101",
    border_value: int = 0,
) -> Detections:
    """The windows that score at least `threshold`, sorted by model, falling score, y and x.

    With `nms`, a hit is dropped if its centre is nearer than `min_distance` to that of a kept hit
    of its model. With a `scale_step`, such as 1.05, the image is also searched shrunk by that
    factor's powers, at up to `levels` sizes in all. Boxes are in the pixels of `x`.
    """
    height, width, _ = check_image("hog_detect", x)
    models = _checked_models(models)
    strides = [model.geometry.checked_stride(window_stride) for model in models]
    outside = border_of("hog_detect", border, border_value)
    if math.isnan(real("hog_detect: threshold", threshold)):
        raise InvalidArgument("hog_detect: threshold must be a number, not NaN.")
    if not 0 <= real("hog_detect: min_distance", min_distance) <= MAX_DISTANCE:
        raise InvalidArgument(
            f"hog_detect: min_distance must be from 0 to {MAX_DISTANCE:,}, not {min_distance}."
        )
    thins = flag("hog_detect: nms", nms) and min_distance > 0
    pyramid = list(_levels((height, width), models, _factors(scale_step, levels)))
    room = sum(
        math.prod(models[k].geometry.windows_in(level.size, window_stride))
        for level in pyramid
        for k in level.models
    )
    hits = detections.no_hits(room)

    def score(blocks: Tensor, level: _Level, number: int) -> None:
        geometry, weights, bias = models[number]
        rows, columns = geometry.windows_in(level.size, window_stride)
        row_step, column_step = geometry.steps(window_stride)
        lanes = vector_width() if column_step <= _WIDEST_STEP else 1
        sides = [(strides[number][axis], geometry.window[axis]) for axis in (1, 0)]
        spans: Any = tuple(tuple(map(kl.runtime, side)) for side in sides)
        if level.factor != 1:
            axes = zip((columns, rows), sides, (width, height), strict=True)
            tables = [_spans(count, *side, level.factor, extent) for count, side, extent in axes]
            spans = kl.general(constant(np.vstack(tables), "int32"))
        down, across = geometry.blocks_in(geometry.window)
        scan = Scan(
            down=kl.runtime(down),
            across=kl.runtime(across),
            row_step=kl.runtime(row_step),
            column_step=column_step if lanes > 1 else kl.runtime(column_step),
            columns=kl.runtime(columns),
            spans=spans,
            model=kl.runtime(number),
            bias=kl.runtime(float(bias)),
            threshold=kl.runtime(float(threshold)),
        )
        tensors = map(kl.general, (blocks, weights, hits))
        grid = rows, ceil_divide(columns, lanes)
        launch(score_windows, grid, *tensors, scan, geometry.block_values, lanes)

    for level in pyramid:
        image = x
        if level.size != (height, width):
            image = empty((*level.size, *x.shape[2:]), "uint8")
            scale_in_256ths(x, image)
        for alike in _grouped(level.models, lambda k: models[k].geometry.gradient):
            planes = gradient_planes(image, [models[k].geometry for k in alike], outside)
            for sharing in _grouped(alike, lambda k: _without_window(models[k].geometry)):
                geometry = models[sharing[0]].geometry
                rows, columns = geometry.blocks_in(level.size)
                step = max(models[k].geometry.steps(window_stride)[1] for k in sharing)
                pitch = padded(columns + vector_width() * min(step, _WIDEST_STEP))
                blocks = empty((rows, geometry.block_values, pitch), "float32")
                fill_blocks(blocks, planes, geometry, columns)
                for number in sharing:
                    score(blocks, level, number)

    detections.sort(hits)
    if not thins or not pyramid:
        return Detections(hits)
    spacing = min(map(min, strides)) if len(pyramid) == 1 else 0
    return Detections(detections.thinned(hits, min_distance, (len(models), height, width), spacing))


def _checked_models(models: Any) -> list[HogModel]:
    models = [models] if isinstance(models, HogModel) else models
    is_sequence = isinstance(models, list | tuple)
    if not (is_sequence and all(isinstance(m, list | tuple) and len(m) == 3 for m in models)):
        raise DtypeError(
            "hog_detect: models must be a HogModel(geometry, weights, bias), or a list of them."
        )
    if not models:
        raise InvalidArgument("hog_detect: the list of models is empty.")
    for number, (geometry, weights, bias) in enumerate(models):
        name = f"hog_detect: model {number}"
        check_geometry(name, geometry)
        check_tensor(f"{name}: the weights", weights, dtypes=["float32"])
        check_shape(f"{name}: the weights for its geometry", weights, [geometry.length])
        if not math.isfinite(real(f"{name}: the bias", bias)):
            raise InvalidArgument(f"{name}: the bias must be finite, not {bias}.")
    return [HogModel(geometry, dense(weights), bias) for geometry, weights, bias in models]


def _factors(scale_step: float | None, levels: int) -> Iterator[float]:
    levels = integer("hog_detect: levels", levels, least=1, most=_MOST_LEVELS)
    if scale_step is not None and not 1 < real("hog_detect: scale_step", scale_step) < math.inf:
        raise InvalidArgument(f"hog_detect: scale_step must be above 1, not {scale_step}.")
    factor = 1.0
    for _ in range(levels if scale_step else 1):
        yield factor
        factor *= float(scale_step or 1)  # step by step, which rounds as OpenCV does


def _levels(size: Size, models: list[HogModel], factors: Iterable[float]) -> Iterator[_Level]:
    for factor in factors:
        shrunk = size if factor == 1 else (round(size[0] / factor), round(size[1] / factor))
        if fitting := [k for k, m in enumerate(models) if all(m.geometry.windows_in(shrunk))]:
            yield _Level(factor, shrunk, fitting)


def _spans(count: int, stride: int, window: int, factor: float, extent: int) -> NDArray[Any]:
    """Along one axis, where each window starts in the original image, and how far it reaches."""
    starts = np.rint(np.arange(count) * stride * factor)
    return np.column_stack([starts, np.minimum(round(window * factor), extent - starts)])


def _without_window(geometry: HogGeometry) -> HogGeometry:
    return replace(geometry, window=geometry.block)


def _grouped(numbers: list[int], key: Callable[[int], Hashable]) -> Iterable[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for number in numbers:
        groups.setdefault(key(number), []).append(number)
    return groups.values()
