"""Dispatches as an object file: the kernels' images, and a function that calls them in turn."""

import struct
from collections.abc import Sequence

from devmem.vendor import Binary, Dispatch
from devmem_cpu.images import Image
from devmem_cpu.processors import Processor

_ALIGNMENTS = {"x86_64": 64, "aarch64": 4096}
"""Arm's code finds its constants by their offsets within a page."""
_GROUPS = """
define internal void @groups(ptr %kernel, ptr %buffers, ptr %words, i32 %count, ptr %scratch)
    noinline nounwind #0 {
entry:
  br label %next
next:
  %group = phi i32 [0, %entry], [%following, %next]
  call void %kernel(ptr %buffers, ptr %words, i32 %group, ptr %scratch)
  %following = add i32 %group, 1
  %more = icmp ult i32 %following, %count
  br i1 %more, label %next, label %done
done:
  ret void
}"""


def linkable_source(name: str, dispatches: Sequence[Dispatch], processor: Processor) -> str:
    """LLVM IR for `void name(void *const blocks[], void *scratch)`."""
    binaries: list[Binary] = [*dict.fromkeys(dispatch.kernel for dispatch in dispatches)]
    images = [Image.unpack(binary.code) for binary in binaries]
    alignment, lines = _ALIGNMENTS[processor.architecture], [_GROUPS]
    for number, image in enumerate(images):  # a prologue is data among the code
        content = f'[{len(image.code)} x i8] c"\\{image.code.hex(chr(92))}"'
        lines.append(
            f"define internal void @image{number}() naked nounwind align {alignment} "
            f"prologue {content} {{ unreachable }}"
        )
    most = max((len(dispatch.bindings) for dispatch in dispatches), default=0)
    body = [f"%buffers = alloca [{most} x ptr]"]
    numbers = {binary: number for number, binary in enumerate(binaries)}
    for k, (binary, bindings, words, groups, _) in enumerate(dispatches):
        values = ", ".join(f"i32 {word}" for (word,) in struct.iter_unpack("i", words))
        lines.append(f"@words{k} = private constant [{len(words) // 4} x i32] [{values}]")
        for n, (block, offset, _) in enumerate(bindings):
            body += [
                f"%cell{k}.{n} = getelementptr ptr, ptr %blocks, i32 {block}",
                f"%block{k}.{n} = load ptr, ptr %cell{k}.{n}",
                f"%start{k}.{n} = getelementptr i8, ptr %block{k}.{n}, i64 {offset}",
                f"%place{k}.{n} = getelementptr ptr, ptr %buffers, i32 {n}",
                f"store ptr %start{k}.{n}, ptr %place{k}.{n}",
            ]
        number = numbers[binary]
        start = images[number].functions[binary.name]
        entry = f"getelementptr (i8, ptr @image{number}, i32 {start})"
        body.append(
            f"call void @groups(ptr {entry}, ptr %buffers, ptr @words{k}, i32 {groups}, "
            "ptr %scratch)"
        )
    lines.append(f"define void @{name}(ptr %blocks, ptr %scratch) nounwind #0 {{")
    return "\n".join([*lines, *body, "ret void", "}"])
