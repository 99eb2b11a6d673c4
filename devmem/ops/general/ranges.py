"""Evenly spaced numbers."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import devmem_shaders as kl
from devmem.errors import InvalidArgument
from devmem.launch.assignment import sweep_of
from devmem.launch.expression import Expression
from devmem.launch.operator import operator
from devmem.launch.primitives import empty, launch
from devmem.memory.context import active, require_device
from devmem.memory.device import Device
from devmem.memory.tensor import Tensor
from devmem.ops.checks import NUMBERS, dtype_among, real, whole
from devmem.runtime import registry
from devmem.spec import Dtype
from devmem_shaders.kernels.elementwise import indices
from devmem_shaders.sizes import ceil_divide, larger

_I32, _I64, _F32 = map(np.dtype, ("int32", "int64", "float32"))
_FINEST_EXACT_STEP = 1 << 10


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    device: Device | str | None = None,
) -> Tensor:
    """start, start + step, ... short of `stop`, as in NumPy. One number alone is `stop`.

    The dtype is int64, or float32 if a number is a float. In a program, `device` is not needed.
    """
    numbers = [*map(_number, (0, start, step) if stop is None else (start, stop, step))]
    whole_numbers = all(isinstance(x, int) for x in numbers)
    dtype = (_I64 if whole_numbers else _F32) if dtype is None else dtype
    dtype = dtype_among("arange: dtype", dtype, NUMBERS)
    start, stop, step = numbers
    if step == 0:
        raise InvalidArgument("arange: step must not be 0.")
    count = _count(start, stop, step)
    if dtype.kind != "f":
        Expression.number("arange", start + larger(count - 1, 0) * step, dtype)
        Expression.number("arange", start, dtype)
    device = device_for(device)
    return _arange(None if active() else device.empty(0), start, step, count, dtype)


def device_for(device: Device | str | None) -> Device:
    """Where an operator without a tensor runs."""
    context = active()
    if context and device is not None:
        require_device(context.device, registry.device(device))
    return context.device if context else registry.device(device)


def _number(value: Any) -> Any:
    if isinstance(value, int | np.integer):
        return whole(value)
    if not math.isfinite(real("arange: each number", value)):
        raise InvalidArgument(f"arange: the numbers must be finite, not {value}.")
    return float(value)


def _count(*numbers: Any) -> int:
    """In integers where floats would be exact too, so that a size stays symbolic."""
    ratios = [(x, 1) if isinstance(x, int) else x.as_integer_ratio() for x in numbers]
    unit = max(bottom for _, bottom in ratios)
    if unit > _FINEST_EXACT_STEP:
        start, stop, step = numbers
        return int(np.ceil(np.clip((stop - start) / step, 0, 2.0**63)))
    start, stop, step = (top * (unit // bottom) for top, bottom in ratios)
    distance = stop - start if step > 0 else start - stop
    return larger(ceil_divide(distance, abs(step)), 0)


def _affine(index: kl.Value, start: kl.Value, step: kl.Value) -> kl.Value:
    return index.cast(start.type.scalar) * step + start


@operator(epilogue="epilogue")
def _arange(
    anchor: Tensor | None,
    start: float,
    step: float,
    count: int,
    dtype: Dtype,
    epilogue: Expression | None = None,
) -> Tensor:
    """An eager call needs a tensor, the `anchor`, to say where it runs."""
    work = _I64 if isinstance(start, int) and isinstance(step, int) else _F32
    numbers = [Expression.number("arange", x, work) for x in (start, step)]
    values = Expression.apply(_affine, [Expression.result(_I32), *numbers], work).cast(dtype)
    values = epilogue.inline(None, values) if epilogue else values
    out = empty((count,), values.dtype)
    views = values.views(out)
    grid, sweep = sweep_of(views)
    launch(indices, grid, values.output(views), sweep)
    return out
