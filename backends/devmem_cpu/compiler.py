"""Compiles LLVM IR for the host and loads it into this process."""

import itertools
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from devmem.vendor import BuildFailed, cached_builds


class Compiler:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        processor, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        self._toolchain = f"LLVM {llvm.llvm_version_info} {processor} {features}"
        self._machine = llvm.Target.from_default_triple().create_target_machine(
            processor, features, opt=3, reloc="pic", codemodel="small", jit=True
        )
        # The default linker may put code and its constants over 2 GiB apart, and then aborts.
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        self._libraries: list[Any] = []
        self._numbers = itertools.count()

    def load(self, sources: Sequence[str], symbols: Sequence[str]) -> list[int]:
        """The address of each source's symbol. It is valid for as long as this compiler lives."""
        binaries = cached_builds(self._toolchain, sources, lambda new: [*map(self._compile, new)])
        addresses = []
        for binary, symbol in zip(binaries, symbols, strict=True):
            builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
            library = builder.export_symbol(symbol).link(self._jit, f"library{next(self._numbers)}")
            self._libraries.append(library)
            addresses.append(library[symbol])
        return addresses

    def _compile(self, source: str) -> bytes:
        try:
            module = llvm.parse_assembly(source)
            module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
            module.verify()
        except RuntimeError as error:
            raise BuildFailed(f"LLVM rejected a kernel: {error}") from error
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = False  # kernels unroll for themselves, in Python
        passes = llvm.create_pass_builder(self._machine, options)
        passes.getModulePassManager().run(module, passes)
        return bytes(self._machine.emit_object(module))
