"""Dot products of four bytes."""

from devmem_shaders.control import target
from devmem_shaders.errors import KernelError
from devmem_shaders.types import Type, i8, i32, u8
from devmem_shaders.values import Value, emit

_BYTE_TYPES: dict[str | None, Type] = {"vnni": u8, "sdot": i8}


def dot(values: Value, words: Value, total: Value) -> Value:
    """To each i32 lane of `total`, add the dot product of `values` with that lane of `words`.

    `values` are four u8 or four i8. A word holds four i8, the first in its lowest bits. The sum
    wraps. It is one instruction on a target whose `byte_dot` takes this type, in full vectors.
    """
    if values.lanes != 4 or values.type.scalar not in (u8, i8):
        raise KernelError(f"`dot` multiplies four u8 or four i8, not {values.type}.")
    if words.type.scalar != i32 or total.type != words.type:
        raise KernelError(f"`dot` needs equal i32 vectors, not {words.type} and {total.type}.")
    instruction = target().byte_dot if words.lanes == target().lanes() else None
    if instruction == "pmaddwd" or _BYTE_TYPES.get(instruction) == values.type.scalar:
        return emit("dot", total.type, values, words, total, attr=instruction)
    for k, value in enumerate(values):
        total = total + value.cast(i32) * ((words << 24 - 8 * k if k < 3 else words) >> 24)
    return total
