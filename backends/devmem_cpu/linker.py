"""Lays an object's code and constants out together, and resolves the references between them.

Every reference is relative, so the result runs from the start of any page.
"""

import struct
from collections.abc import Callable

from devmem.vendor import BuildFailed

Sections = list[tuple[str, bytes]]
"""An ELF object's, with their names."""
_ALIGNMENT = 64
"""That of the widest vector."""
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")
_GLOBAL_FUNCTION = 0x12


def link(sections: Sections) -> tuple[bytes, dict[str, int]]:
    """Return the bytes to map, and the offset of each exported function."""
    contents = dict(sections)
    image, starts = bytearray(), {}
    for name, data in sections:
        if name.startswith((".text", ".rodata")):
            image += bytes(-len(image) % _ALIGNMENT)
            starts[name] = len(image)
            image += data

    symbols: list[tuple[str, int | None]] = []
    exports = {}
    for text, kind, _, section, value, _ in _SYMBOL.iter_unpack(contents[".symtab"]):
        name = contents[".strtab"][text:].partition(b"\0")[0].decode()
        home = sections[section][0] if section < len(sections) else ""
        symbols.append((name or home, starts[home] + value if home in starts else None))
        if kind == _GLOBAL_FUNCTION and home in starts:
            exports[name] = starts[home] + value

    for home, start in starts.items():
        for at, kind, symbol, addend in _RELOCATION.iter_unpack(contents.get(f".rela{home}", b"")):
            name, offset = symbols[symbol]
            if offset is None or kind not in _FIELDS:
                raise BuildFailed(
                    f"{', '.join(exports)} refers to {name!r} by relocation {kind}, but can only "
                    "refer to its own code and constants."
                )
            place = start + at
            (word,) = struct.unpack_from("<I", image, place)
            struct.pack_into("<I", image, place, _FIELDS[kind](word, offset + addend, place))
    return bytes(image), exports


_Field = Callable[[int, int, int], int]
"""Completes a 32-bit word, given the offsets of its target and of itself."""


def _distance(word: int, target: int, place: int) -> int:
    return target - place & 0xFFFF_FFFF


def _branch(word: int, target: int, place: int) -> int:
    return word | target - place >> 2 & 0x3FF_FFFF


def _page(word: int, target: int, place: int) -> int:
    """ADRP. Near a page's end a Cortex-A53 may get it wrong (erratum 843419), so prefer ADR."""
    distance = (target & ~0xFFF) - place
    if abs(distance) < 1 << 20:
        word &= ~(1 << 31)
    else:
        distance = (target >> 12) - (place >> 12)
    return word | (distance & 3) << 29 | (distance >> 2 & 0x7_FFFF) << 5


def _within_page(unit: int) -> _Field:
    return lambda word, target, place: word | (target & 0xFFF) // unit << 10


_FIELDS: dict[int, _Field] = {
    2: _distance,  # R_X86_64_PC32
    4: _distance,  # R_X86_64_PLT32
    261: _distance,  # R_AARCH64_PREL32
    275: _page,  # R_AARCH64_ADR_PREL_PG_HI21
    277: _within_page(1),  # R_AARCH64_ADD_ABS_LO12_NC
    278: _within_page(1),  # R_AARCH64_LDST8_ABS_LO12_NC
    282: _branch,  # R_AARCH64_JUMP26
    283: _branch,  # R_AARCH64_CALL26
    284: _within_page(2),  # R_AARCH64_LDST16_ABS_LO12_NC
    285: _within_page(4),  # R_AARCH64_LDST32_ABS_LO12_NC
    286: _within_page(8),  # R_AARCH64_LDST64_ABS_LO12_NC
    299: _within_page(16),  # R_AARCH64_LDST128_ABS_LO12_NC
}
