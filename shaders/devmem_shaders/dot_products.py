"""Dot products of four bytes."""

from devmem_shaders.control import target
from devmem_shaders.errors import KernelError
from devmem_shaders.targets import Target
from devmem_shaders.types import Type, i8, i32, u8, u32
from devmem_shaders.values import Value, emit, shuffle

_BYTE_TYPES: dict[str | None, Type] = {"vnni": u8, "sdot": i8, "smull": i8}


def dot(values: Value, words: Value, total: Value, *, bits: int = 8) -> Value:
    """To each i32 lane of `total`, add the dot product of `values` with that lane of `words`.

    `values` are four u8 or four i8. A word holds four i8, the first in its lowest bits. The sum
    wraps. It is one instruction on a target whose `byte_dot` takes this type, in full vectors.

    Words of u32 hold four u8 below 2**`bits` instead, and take values of i8.

    `total` may instead have two lanes for each word: one for its first two products, and one for
    the others. Only that form is fast with "smull".
    """
    if values.lanes != 4 or values.type.scalar not in (u8, i8):
        raise KernelError(f"`dot` multiplies four u8 or four i8, not {values.type}.")
    if words.type.scalar == u32 and values.type.scalar == i8:
        return _dot_with_unsigned(values, words, total, bits)
    totals = words.type, i32.with_lanes(2 * words.lanes)
    if words.type.scalar != i32 or total.type not in totals:
        raise KernelError(f"`dot` cannot add products with {words.type} to {total.type}.")
    parts, instruction = total.lanes // words.lanes, target().byte_dot
    takes_type = instruction == "pmaddwd" or _BYTE_TYPES.get(instruction) == values.type.scalar
    if takes_type and words.lanes == target().lanes() and parts == target().lanes_per_dot:
        return emit("dot", total.type, values, words, total, attr=instruction)
    if parts == 2:
        halves = (
            dot(values, words & 0xFFFF, total[0::2]),
            dot(values, words & -0x10000, total[1::2]),
        )
        return shuffle(halves, [lane // 2 + lane % 2 * words.lanes for lane in range(total.lanes)])
    for k, value in enumerate(values):
        total = total + value.cast(i32) * ((words << 24 - 8 * k if k < 3 else words) >> 24)
    return total


def unsigned_dot(machine: Target, bits: int) -> str | None:
    """The instruction for words of u32, if there is one. "pmaddubsw" would saturate at 8 bits."""
    if machine.byte_dot == "vnni" or (machine.byte_dot == "sdot" and bits < 8):
        return machine.byte_dot
    is_wide = machine.byte_dot == "pmaddwd" and machine.vector_bytes > 16  # SSE2 lacks it
    return "pmaddubsw" if is_wide and bits < 8 else None


def _dot_with_unsigned(values: Value, words: Value, total: Value, bits: int) -> Value:
    instruction = unsigned_dot(target(), bits)
    if instruction and total.type == words.cast(i32).type == i32.with_lanes(target().lanes()):
        return emit("dot", total.type, values, words.cast(i32), total, attr=instruction)
    if bits < 8:
        return dot(values, words.cast(i32), total)
    # A byte is twice its upper seven bits, and its lowest.
    upper, lowest = (words >> 1 & 0x7F7F7F7F).cast(i32), (words & 0x01010101).cast(i32)
    return dot(values, upper, dot(values, upper, dot(values, lowest, total)))
