"""The CPU's driver. Every call has finished when it returns, so tokens carry nothing."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from devmem.vendor import Adapter, Bytes, Dispatch, Driver, Module, aligned_host_memory, render_llvm
from devmem_cpu.compiler import Compiler
from devmem_cpu.team import Team


class Block(NamedTuple):
    memory: Bytes
    address: int


class Recording(NamedTuple):
    address: int
    length: int
    parallel: bool
    arrays: "list[array[int]]"
    """The commands, and what they point to."""


class CpuDriver(Driver[Block, int, None]):
    def __init__(self, adapter: Adapter) -> None:
        self._compiler = Compiler()
        self._team = Team(self._compiler, adapter.target.units)

    def allocate(self, nbytes: int, alignment: int) -> Block:
        return self.import_memory(aligned_host_memory(nbytes, alignment))

    def import_memory(self, memory: Bytes) -> Block:
        return Block(memory, memory.ctypes.data)

    def free(self, block: Block) -> None:
        """NumPy frees the memory with its last reference."""

    def address(self, block: Block) -> int:
        return block.address

    def host_view(self, block: Block) -> Bytes:
        return block.memory

    def write(self, queue: int, block: Block, offset: int, data: Bytes) -> None:
        block.memory[offset : offset + data.size] = data

    def read(self, queue: int, block: Block, offset: int, out: Bytes) -> None:
        out[:] = block.memory[offset : offset + out.size]

    def copy(self, queue: int, target: Block, to: int, source: Block, at: int, size: int) -> None:
        target.memory[to : to + size] = source.memory[at : at + size]

    def build(self, modules: Sequence[Module]) -> list[int]:
        functions = [module.function for module in modules]
        return self._compiler.load([*map(render_llvm, functions)], [f.name for f in functions])

    def record(self, dispatches: Sequence[Dispatch]) -> Recording:
        commands, parallel = array("Q"), False
        arguments: list[array[int]] = []
        for kernel, bindings, words, groups, _ in dispatches:
            buffers = array("Q", [block.address + offset for block, offset, _ in bindings])
            values = array("i", words)
            commands.extend((kernel, buffers.buffer_info()[0], values.buffer_info()[0], groups))
            arguments += buffers, values
            parallel |= groups > 1
        return Recording(
            commands.buffer_info()[0], len(dispatches), parallel, [commands, *arguments]
        )

    def replay(self, queue: int, recording: Recording) -> None:
        address, length, parallel, _ = recording
        self._team.run(address, length, parallel)

    def launch(self, queue: int, dispatches: Sequence[Dispatch]) -> None:
        self.replay(queue, self.record(dispatches))

    def signal(self, queue: int) -> None:
        return None

    def wait(self, token: None) -> None:
        pass

    def poll(self, token: None) -> bool:
        return True

    def close(self) -> None:
        self._team.close()
