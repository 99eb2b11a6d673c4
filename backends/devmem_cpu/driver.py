"""The CPU's driver. Every call has finished when it returns, so tokens carry nothing."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from ctypes import addressof, c_char
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from devmem.vendor import (
    Adapter,
    Binary,
    BinaryDriver,
    Bytes,
    Dispatch,
    TableRow,
    Unsupported,
    aligned_host_memory,
)
from devmem_cpu.detection import host_processor
from devmem_cpu.images import Image, build_images, build_object, kernel_source
from devmem_cpu.loader import Code
from devmem_cpu.processors import Processor
from devmem_cpu.team import Command, CommandTable, Kernel, Team, Work

if TYPE_CHECKING:
    from devmem.vendor import Module

_MOST_VIEWS = 16
_first_byte: Any = c_char.from_buffer


class Block:
    __slots__ = ("address", "memory", "view")

    def __init__(self, memory: Bytes) -> None:
        self.memory = memory
        self.address: int = memory.ctypes.data

        @lru_cache(_MOST_VIEWS)  # making one takes longer than copying a small one
        def view(offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
            return np.ndarray(shape, dtype, memory, offset)

        self.view = view


class StandIn:
    __slots__ = ("cell",)

    def __init__(self) -> None:
        self.cell = array("Q", [0])
        """The address of the array that it means now."""


class CpuDriver(BinaryDriver[Block, Kernel, None]):
    concurrent_waits = takes_tables = True

    def __init__(self, adapter: Adapter) -> None:
        self._processor: Processor = adapter.handle
        self._lacking = host_processor().lacks(self._processor)
        self._cores = adapter.target.units
        self._team = Team(host_processor(), adapter.target.units)

    def allocate(self, nbytes: int, alignment: int) -> Block:
        return self.import_memory(aligned_host_memory(nbytes, alignment))

    def import_memory(self, memory: Bytes) -> Block:
        return Block(memory)

    def free(self, block: Block) -> None:
        """NumPy frees the memory with its last reference."""

    def address(self, block: Block) -> int:
        return block.address

    def host_view(self, block: Block) -> Bytes:
        return block.memory

    def stand_in(self) -> Any:
        return StandIn()

    def lend(self, block: Any, array: NDArray[Any]) -> None:
        try:
            block.cell[0] = addressof(_first_byte(array))
        except TypeError:  # it is read-only. `ctypes` takes five times as long
            block.cell[0] = array.ctypes.data

    def write(self, queue: int, block: Block, offset: int, data: Bytes) -> None:
        block.memory[offset : offset + data.size] = data

    def read(self, queue: int, block: Block, offset: int, out: Bytes) -> None:
        out[:] = block.memory[offset : offset + out.size]

    def read_array(
        self, queue: int, block: Block, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> NDArray[Any]:
        return block.view(offset, shape, dtype).copy()

    def copy(self, queue: int, target: Block, to: int, source: Block, at: int, size: int) -> None:
        target.memory[to : to + size] = source.memory[at : at + size]

    def binaries(self, modules: Sequence[Module]) -> list[Binary]:
        from devmem.vendor import scratch_bytes

        binaries = []

        def source_of(module: Module) -> str:
            """Only one kernel at a time is held in its lowered form."""
            binaries.append(Binary.of(module, b"", scratch_bytes(module.function)))
            source = kernel_source(module, self._processor)
            module.forget_function()
            return source

        images = build_images(map(source_of, modules), self._processor, cores=self._cores)
        return [x._replace(code=y.packed()) for x, y in zip(binaries, images, strict=True)]

    def object_file(self, name: str, dispatches: Sequence[Dispatch]) -> bytes:
        from devmem_cpu.export import linkable_source

        return build_object(linkable_source(name, dispatches, self._processor), self._processor)

    def load(self, binaries: Sequence[Binary]) -> list[Kernel]:
        pairs = ((binary, Code(Image.unpack(binary.code))) for binary in binaries)
        return [Kernel(code.functions[x.name], code, x.scratch) for x, code in pairs]

    def _make_ready(self, kernels: Iterable[Kernel]) -> None:
        if self._lacking:
            raise Unsupported(
                f"Kernels for {self._processor.name} can be built here, but not run: this "
                f"{host_processor().name} lacks {', '.join(self._lacking)}. Unset DEVMEM_CPU."
            )
        self._team.reserve_scratch(max(kernel.scratch for kernel in kernels))

    def prepare_table(self, rows: Sequence[TableRow]) -> CommandTable:
        self._make_ready(row.kernel for row in rows)
        return CommandTable(self._team, rows)

    def launch_table(
        self,
        queue: int,
        table: CommandTable,
        blocks: Sequence[Any],
        offsets: NDArray[np.int64],
        words: NDArray[np.int64],
        groups: NDArray[np.int64],
    ) -> None:
        addresses = [x.cell[0] if type(x) is StandIn else x.address for x in blocks]
        table.run(addresses, offsets, words, groups)

    def record(self, dispatches: Sequence[Dispatch]) -> Work:
        self._make_ready(kernel for kernel, *_ in dispatches)
        commands: list[Command] = []
        for kernel, bindings, words, groups, _ in dispatches:
            buffers = array("Q", [offset for _, offset, _ in bindings])
            for number, (block, _, _) in enumerate(bindings):
                if type(block) is StandIn:
                    commands.append(self._team.relocation(buffers, number, block.cell))
                else:
                    buffers[number] += block.address
            commands.append((kernel, buffers, array("i", words), groups))
        return self._team.prepare(commands)

    def replay(self, queue: int, recording: Work) -> None:
        recording()

    def launch(self, queue: int, dispatches: Sequence[Dispatch]) -> None:
        self.replay(queue, self.record(dispatches))

    def signal(self, queue: int) -> None:
        return None

    def wait(self, token: None) -> None:
        pass

    def poll(self, token: None) -> bool:
        return True

    def after_fork(self) -> bool:
        self._team.forget_helpers()
        return True

    def close(self) -> None:
        self._team.close()
