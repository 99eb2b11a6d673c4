"""Compiles LLVM IR for any processor. Importing this loads LLVM, so only a cache miss does.

Code follows the strictest rules of Linux, Windows and macOS, so one object serves all three.
Workers run this file as a script. It imports nothing of devmem, which would double their start.
"""

from __future__ import annotations

import marshal
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

if TYPE_CHECKING:
    from devmem_cpu.linker import Sections
    from devmem_cpu.processors import Processor

_ATTRIBUTES = (
    '"no-builtins"',  # loops stay loops, since an image cannot call memset
    '"probe-stack"="inline-asm"',  # Windows grows a stack one page at a time
    "noredzone",  # and may overwrite what lies below the stack pointer
)
# Apple and Microsoft keep x18 for the system, and x29 for the chain of frames.
_ARM_ATTRIBUTES = ('"frame-pointer"="non-leaf"',)
_ARM_FEATURES = ("neon", "reserve-x18")


class Rejected(Exception):
    """LLVM cannot compile a source."""


class Compiler:
    """Functions take the processor's tuning and the systems' rules from attribute group #0."""

    def __init__(self, processor: Processor, optimise: bool = True) -> None:
        self._optimises = optimise
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        llvm.initialize_native_asmparser()
        baseline, features = "x86-64", sorted(processor.features)
        attributes = [f'"tune-cpu"="{processor.name}"', *_ATTRIBUTES]
        if processor.architecture == "aarch64":
            baseline = "generic"
            features += _ARM_FEATURES
            attributes += _ARM_ATTRIBUTES
            if "lse" not in processor.features:  # any of its cores may be a Cortex-A53
                features.append("fix-cortex-a53-835769")
        self._attributes = f"attributes #0 = {{ {' '.join(attributes)} }}"
        target = llvm.Target.from_triple(f"{processor.architecture}-unknown-linux-gnu")
        self._machine = target.create_target_machine(
            baseline, ",".join(f"+{x}" for x in features), opt=3, reloc="pic", codemodel="small"
        )
        self._machine.set_asm_verbosity(True)  # comments in `assembly` mark the loops

    def object(self, source: str) -> bytes:
        """An ELF object."""
        with self._module(source) as module:
            return bytes(self._machine.emit_object(module))

    def sections(self, source: str) -> Sections:
        with llvm.ObjectFileRef.from_data(self.object(source)) as file:
            return [((each.name() or b"").decode(), each.data()) for each in file.sections()]

    def assembly(self, source: str) -> str:
        with self._module(source) as module:
            return str(self._machine.emit_assembly(module))

    @contextmanager
    def _module(self, source: str) -> Iterator[llvm.ModuleRef]:
        # A context keeps every constant that it has seen, so each module gets its own.
        with llvm.create_context() as context:
            try:
                module = llvm.parse_assembly(f"{source}\n{self._attributes}", context)
            except RuntimeError as error:
                raise Rejected(f"LLVM cannot parse a kernel: {error}") from error
            with module:
                self._prepare(module)
                if self._optimises:
                    self._optimise(module, only_tidy='"optimised-loops"' in source)
                yield module

    def _prepare(self, module: llvm.ModuleRef) -> None:
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        try:
            module.verify()
        except RuntimeError as error:
            raise Rejected(f"LLVM rejected a kernel: {error}") from error

    def _optimise(self, module: llvm.ModuleRef, *, only_tidy: bool) -> None:
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = False  # kernels unroll for themselves, in Python
        with llvm.create_pass_builder(self._machine, options) as builder:
            passes = _tidying() if only_tidy else builder.getModulePassManager()
            try:
                passes.run(module, builder)
            finally:
                # Its own `close` finds an empty `_dispose` first, and so frees nothing.
                NewPassManager._dispose(passes)
                passes.detach()


def _tidying() -> llvm.ModulePassManager:
    """They take a quarter of the time of the whole pipeline, most of which analyses loops."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_aggressive_dce_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_reassociate_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


def release_llvm() -> None:
    """llvmlite takes its lock in Python, so an interrupt can leave it held by this thread."""
    with suppress(RuntimeError):
        while True:
            llvm.ffi.lib._lock._lock.release()


def _work() -> None:
    """It reads its settings, and then compressed sources until an empty one."""
    name, architecture, features, optimise = marshal.load(sys.stdin.buffer)
    processor = SimpleNamespace(name=name, architecture=architecture, features=features)
    compiler, compiled = Compiler(cast("Processor", processor), optimise), []
    while source := marshal.load(sys.stdin.buffer):
        compiled.append(compiler.sections(zlib.decompress(source).decode()))
    sys.stdout.buffer.write(marshal.dumps(compiled))


if __name__ == "__main__":
    _work()
