"""The names that kernels use. The package offers them, as `import devmem_shaders as kl`."""

from devmem_shaders.buffers import Buffer, group_array, private_array
from devmem_shaders.control import barrier, break_if, index, loop, member, position, target, when
from devmem_shaders.dot_products import dot
from devmem_shaders.kernel import Float, Int, Kernel, fixed, general, runtime, shaped
from devmem_shaders.math import (
    ceil,
    clamp,
    copysign,
    floor,
    fma,
    fold_lanes,
    isnan,
    lane_numbers,
    maximum,
    minimum,
    polynomial,
    power_of_two,
    round,
    saturate,
    signbit,
    sqrt,
)
from devmem_shaders.sizes import ceil_divide
from devmem_shaders.targets import Target
from devmem_shaders.transcendental import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cos,
    cosh,
    erf,
    exp,
    exp_of_negative,
    expm1,
    log,
    log1p,
    power,
    sigmoid,
    sin,
    sinh,
    tan,
    tanh,
)
from devmem_shaders.types import Type, boolean, f16, f32, i8, i16, i32, i64, u8, u16, u32, u64
from devmem_shaders.values import (
    Index,
    Number,
    Value,
    Variable,
    constant,
    convert,
    join,
    permute,
    select,
    shuffle,
    variable,
)

__all__ = [
    "Buffer", "Float", "Index", "Int", "Kernel", "Number", "Target", "Type", "Value", "Variable",
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "barrier", "boolean", "break_if",
    "ceil", "ceil_divide", "clamp", "constant", "convert", "copysign", "cos", "cosh", "dot", "erf",
    "exp", "exp_of_negative", "expm1", "f16", "f32", "fixed", "floor", "fma", "fold_lanes",
    "general", "group_array", "i8", "i16", "i32", "i64", "index", "isnan", "join", "lane_numbers",
    "log", "log1p", "loop", "maximum", "member", "minimum", "permute", "polynomial", "position",
    "power", "power_of_two", "private_array", "round", "runtime", "saturate", "select", "shaped",
    "shuffle", "sigmoid", "signbit", "sin", "sinh", "sqrt", "tan", "tanh", "target", "u8", "u16",
    "u32", "u64", "variable", "when",
]  # fmt: skip
