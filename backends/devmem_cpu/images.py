"""Machine code as plain data, which is built once and then read from the cache."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from devmem.vendor import BuildFailed, Lock, Unsupported
from devmem_cpu.processors import Processor

if TYPE_CHECKING:
    from devmem.vendor import Module
    from devmem_cpu.compiler import Compiler

T = TypeVar("T")
_FORMAT = 1
"""Rises when the compiler's options or the linker change what a source becomes."""
_compiling = Lock()
_compiling.delay_forks()  # a child would inherit LLVM in the middle of a call


class Image(NamedTuple):
    """Code and constants that refer to nothing else, and run from the start of any page."""

    code: bytes
    functions: dict[str, int]
    """The offset of each, by name."""

    def packed(self) -> bytes:
        return json.dumps(self.functions).encode() + b"\n" + self.code

    @classmethod
    def unpack(cls, packed: bytes) -> Image:
        header, _, code = packed.partition(b"\n")
        return cls(code, json.loads(header))


@cache
def toolchain() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return f"llvmlite {version('llvmlite')}"
    except PackageNotFoundError:
        raise Unsupported(
            "Building kernels for the CPU needs llvmlite: `pip install llvmlite`. Without it, "
            "only saved programs run."
        ) from None


def kernel_source(module: Module, processor: Processor) -> str:
    """LLVM IR for `void kernel(ptr buffers, ptr words, i32 group, ptr scratch)`."""
    from devmem.vendor import render_llvm

    dot, vector_bytes = module.target.byte_dot, module.target.vector_bytes
    lacks_dot = dot and dot not in processor.byte_dots(vector_bytes)
    if lacks_dot and any(node.op == "dot" for node in module.function.nodes()):
        raise Unsupported(  # LLVM would end the process
            f"{processor.name} has no {dot} for vectors of {vector_bytes} bytes. Choose another "
            "`byte_dot`, or another processor with DEVMEM_CPU."
        )
    arm = processor.architecture == "aarch64"
    return render_llvm(
        module.function,
        halves=arm or "f16c" in processor.features,
        rounding=arm or "sse4.1" in processor.features,
        scratch=True,
    )


def system_convention(processor: Processor) -> str:
    """LLVM's name for how this system calls functions. Images use "ccc" among themselves."""
    return "win64cc" if sys.platform == "win32" and processor.architecture == "x86_64" else "ccc"


def build_images(
    sources: Iterable[str], processor: Processor, *, optimise: bool = True, cores: int = 1
) -> list[Image]:
    """IR that was written by hand gains nothing from `optimise`, which takes most of a build."""
    from devmem.vendor import streamed_builds

    def build(missing: Iterator[str]) -> list[bytes]:
        from devmem_cpu.linker import link
        from devmem_cpu.workers import compiled_apart

        objects = compiled_apart(missing, processor, optimise, cores)
        if left := {k: source for k, source in enumerate(objects) if isinstance(source, str)}:
            here = _in_llvm(processor, optimise, lambda x: [*map(x.sections, left.values())])
            for k, sections in zip(left, here, strict=True):
                objects[k] = sections
        return [Image(*link(x)).packed() for x in objects if not isinstance(x, str)]

    key = f"{toolchain()} {_FORMAT} {processor} {optimise}"
    entries = streamed_builds(key, sources, lambda missing: _compiling.call(build, missing))
    return [*map(Image.unpack, entries)]


def build_object(source: str, processor: Processor) -> bytes:
    """An ELF object, as it is."""
    toolchain()
    return _compiling.call(lambda: _in_llvm(processor, False, lambda x: x.object(source)))


def _in_llvm(processor: Processor, optimise: bool, work: Callable[[Compiler], T]) -> T:
    from devmem_cpu.compiler import Compiler, Rejected, release_llvm

    try:
        return work(Compiler(processor, optimise))
    except Rejected as error:
        raise BuildFailed(str(error)) from error
    finally:
        release_llvm()
