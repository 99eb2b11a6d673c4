"""Which outputs an operator defines when its border is "undefined"."""

import inspect
from collections.abc import Callable, Sequence
from math import ceil, floor
from types import SimpleNamespace
from typing import Any

import numpy as np

from devmem.errors import InvalidArgument
from devmem.launch.operator import Operator
from devmem.launch.reads import Reads, Use
from devmem.launch.schedule import ScheduleBuilder
from devmem.ops.checks import integers, one_of
from devmem.ops.vision.edges import canny
from devmem.ops.vision.filters import SOBEL, convolve, gaussian5x5, gaussian_pyramid, scharr, sobel
from devmem.ops.vision.scaling import scale
from devmem.runtime.trees import tensors_in
from devmem_shaders import Target
from devmem_shaders.kernels.blends import Linear

_FUNCTIONS: list[Any] = [canny, convolve, gaussian5x5, gaussian_pyramid, scale, scharr, sobel]


def valid_rectangle(
    function: Callable[..., Any], shape: Sequence[int], *args: Any, **kwargs: Any
) -> tuple[slice, slice]:
    """The rows and columns of `function(image, *args, **kwargs)` that need no pixel outside.

    `shape` is the image's. For `gaussian_pyramid`, they are those of the last level.
    """
    if not any(function is known for known in _FUNCTIONS):
        names = ", ".join(known.__name__ for known in _FUNCTIONS)
        raise InvalidArgument(f"valid_rectangle: the function must be one of {names}.")
    try:
        arguments = _arguments(function, (None, *args), kwargs)
    except TypeError as error:
        raise InvalidArgument(f"valid_rectangle: {function.__name__}: {error}.") from None
    sides = shape[:2] if isinstance(shape, Sequence | np.ndarray) and np.iterable(shape) else ()
    height, width = integers("valid_rectangle: the shape", sides, 2, least=1)
    if function is scale:  # its declaration is a bound, and only for powers of two
        return _of_scale(0, height, arguments), _of_scale(1, width, arguments)
    if function is canny:  # only the gradient and its neighbours count, not hysteresis
        radius = one_of("valid_rectangle: aperture", arguments["aperture"], SOBEL) // 2 + 1
        reads = [Reads(axis, -radius, radius) for axis in range(2)]
    else:
        reads = _DeclaredReads().of(function, args, kwargs)
    return _inside(reads[0], height), _inside(reads[1], width)


class _DeclaredReads(ScheduleBuilder):
    """Calls a filter on no device, so that it checks its arguments, and asks what it reads."""

    def __init__(self) -> None:
        device: Any = SimpleNamespace(target=Target())
        super().__init__(device, shapes_only=True)
        self._image = self.input(((1, 1), np.dtype("uint8"), True), "image")
        self._reads = [Reads(0), Reads(1)]

    def of(self, function: Callable[..., Any], args: Any, kwargs: Any) -> list[Reads]:
        self.run(function, self._image, *args, **kwargs)
        return self._reads

    def call(self, operator: Operator[..., Any], args: Any, kwargs: Any) -> Any:
        results, arguments = operator.lower(*args, **kwargs), _arguments(operator, args, kwargs)
        for number, result in enumerate(tensors_in(results)):  # the last one counts
            uses = (Use(operator.name, arguments, result, number, self._image, k) for k in (0, 1))
            self._reads = [*map(operator.traits["reads"], uses)]
        return results


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


def _inside(reads: Reads, extent: int) -> slice:
    first, last = ceil(-reads.first / reads.stride), floor((extent - 1 - reads.last) / reads.stride)
    return slice(first, max(last + 1, first))


def _of_scale(axis: int, extent: int, arguments: dict[str, Any]) -> slice:
    size = integers("valid_rectangle: size", arguments["size"], 2, least=1)[axis]
    if arguments["interpolation"] != "bilinear":
        return slice(0, size)
    places = Linear(extent, size, arguments["sampling"] != "top_left").at(np.arange(size))
    first = int(np.count_nonzero(places < 0))
    return slice(first, max(int(np.count_nonzero(places <= extent - 1)), first))
