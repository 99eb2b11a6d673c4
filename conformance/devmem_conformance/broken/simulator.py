"""A correct backend on top of the CPU's, which takes every liberty that the contract allows.

Work waits until somebody needs it, dispatches without a barrier between them run backwards, new
and freed memory holds garbage, and the host cannot map it. Software drivers do none of this.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

import devmem
from devmem.vendor import (
    Adapter,
    Backend,
    Binding,
    Bytes,
    Dispatch,
    Driver,
    DriverError,
    Image,
    Module,
)

_GARBAGE = 0xDB
_MARGIN = 64
"""Keeps a broken driver's stray bytes inside memory that is ours."""


class Block(NamedTuple):
    memory: Bytes
    size: int


class Token(NamedTuple):
    queue: int
    commands: int


class Simulator(Driver[Block, Any, Token]):
    caught_by: ClassVar[str] = ""
    """Of a broken subclass: a case that it fails."""

    def __init__(self, adapter: Adapter) -> None:
        self._limits = adapter.limits
        self._host = devmem.device("cpu").plugin.open(adapter)
        self._waiting = [deque[Callable[[], object]]() for _ in range(adapter.limits.queues)]
        self._done = [0] * adapter.limits.queues

    def allocate(self, nbytes: int, alignment: int) -> Block:
        padded = np.full(nbytes + alignment + _MARGIN, _GARBAGE, np.uint8)
        return Block(padded[-padded.ctypes.data % alignment :], nbytes)

    def address(self, block: Block) -> int:
        return block.memory.ctypes.data

    def free(self, block: Block) -> None:
        block.memory[: block.size] = _GARBAGE

    def write(self, queue: int, block: Block, offset: int, data: Bytes) -> None:
        self.transfer(queue, block.memory[offset : offset + data.size], data.copy())

    def read(self, queue: int, block: Block, offset: int, out: Bytes) -> None:
        self.finish(self.signal(queue))
        out[:] = block.memory[offset : offset + out.size]

    def copy(self, queue: int, target: Block, to: int, source: Block, at: int, size: int) -> None:
        self.transfer(queue, target.memory[to : to + size], source.memory[at : at + size])

    def allocate_image(self, image: Image) -> Block:
        return self.allocate(image.nbytes, 1)

    def free_image(self, image: Block) -> None:
        self.free(image)

    def copy_to_image(self, queue: int, image: Block, source: Block, at: int) -> None:
        self.copy(queue, image, 0, source, at, image.size)

    def copy_from_image(self, queue: int, target: Block, to: int, image: Block) -> None:
        self.copy(queue, target, to, image, 0, image.size)

    def transfer(self, queue: int, target: Bytes, source: Bytes) -> None:
        self._waiting[queue].append(lambda: np.copyto(target, source))

    def build(self, modules: Sequence[Module]) -> list[Any]:
        return self._host.build(modules)

    def launch(self, queue: int, dispatches: Sequence[Dispatch]) -> None:
        stages: list[list[Dispatch]] = []
        for dispatch in dispatches:
            if dispatch.groups > self._limits.max_groups:
                raise DriverError(f"{dispatch.groups:,} workgroups are beyond the limit.")
            if dispatch.barrier or not stages:
                stages.append([])
            bindings = tuple(map(self._on_host, dispatch.bindings))
            stages[-1].insert(0, dispatch._replace(bindings=bindings, barrier=True))
        ordered = [dispatch for stage in stages for dispatch in stage]
        self._waiting[queue].append(lambda: self._host.launch(0, ordered))

    def _on_host(self, binding: Binding) -> Binding:
        block, offset, size = binding
        fits = 0 < size <= min(self._limits.max_binding, block.size - offset)
        if not fits or offset % self._limits.binding_alignment:
            raise DriverError(f"Cannot bind {size:,} bytes at {offset:,} of {block.size:,}.")
        return Binding(self._host.import_memory(block.memory), offset, size)

    def signal(self, queue: int) -> Token:
        return Token(queue, self._done[queue] + len(self._waiting[queue]))

    def finish(self, token: Token) -> None:
        while self._done[token.queue] < token.commands:
            self._done[token.queue] += 1
            self._waiting[token.queue].popleft()()

    def wait(self, token: Token) -> None:
        self.finish(token)

    def poll(self, token: Token) -> bool:
        """Each look lets one more command finish."""
        self.finish(Token(token.queue, min(token.commands, self._done[token.queue] + 1)))
        return self._done[token.queue] >= token.commands

    def order(self, queue: int, token: Token) -> None:
        self._waiting[queue].append(lambda: self.finish(token))

    def close(self) -> None:
        self._host.close()


class SimulatedBackend(Backend):
    api_version = 1

    def __init__(self, driver: type[Simulator] = Simulator) -> None:
        self._driver = driver

    def adapters(self) -> Sequence[Adapter]:
        host = devmem.device("cpu").adapter
        limits = replace(
            host.limits,
            max_binding=128 << 20,
            queues=2,
            import_alignment=None,
            writes_stand_ins=False,
            image_dtypes=("float16", "float32", "uint8"),
            max_texture_3d=(2048, 2048, 2048),
            max_texture_2d=(8192, 8192),
            max_texture_layers=2048,
            max_image_buffer=1 << 16,
        )
        return [replace(host, name=self._driver.__name__, limits=limits)]

    def open(self, adapter: Adapter) -> Simulator:
        return self._driver(adapter)


def simulated_device(driver: type[Simulator] = Simulator) -> devmem.Device:
    backend = SimulatedBackend(driver)
    return devmem.Device("simulated", 0, backend, backend.adapters()[0])
