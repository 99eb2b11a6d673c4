"""The blocks that a device holds from its driver: how they grow, and how they stay few and full."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

from devmem.errors import OutOfDeviceMemory
from devmem.hal.connection import Connection
from devmem.hal.driver import Bytes, Image
from devmem.memory.spans import Block, FreeSpans, Span


class Heap:
    """Its callers hold the connection's lock."""

    def __init__(
        self, connection: Connection, granule: int, limit: int, moved: Callable[[Span], None]
    ) -> None:
        self.limit = limit
        self.free = FreeSpans(granule)
        self.blocks: dict[Block, None] = {}
        self._idle_images: dict[Image, list[Block]] = {}
        self.finished: dict[Block, None] = {}
        """Blocks that nothing will use again, until they are released."""
        self.reserved = self.peak = self.driver_allocations = 0
        self._moved = moved
        self._connection = connection
        self._granule = granule

    def grow(
        self,
        nbytes: int,
        alignment: int,
        *,
        cached: bool,
        image: Image | None = None,
        memory: Bytes | None = None,
    ) -> Block:
        if self.reserved + nbytes > self.limit:
            raise OutOfDeviceMemory("The limit is reached.")
        driver = self._connection.driver
        if memory is not None:
            handle = driver.import_memory(memory)
        else:
            handle = driver.allocate_image(image) if image else driver.allocate(nbytes, alignment)
        try:
            host = None if image else driver.host_view(handle)
            block = Block(handle, nbytes, alignment, host, cached, image=image)
        except BaseException:
            driver.free(handle)
            raise
        self.blocks[block] = None
        self.reserved += nbytes
        self.peak = max(self.peak, self.reserved)
        self.driver_allocations += 1
        return block

    def wrap(self, handle: Any, nbytes: int, host: Bytes | None) -> Block:
        block = Block(handle, nbytes, 1, host, cached=False, imported=True)
        self.blocks[block] = None
        return block

    def give_back(self, span: Span) -> None:
        block = span.block
        span.holder = None
        if block.cached:
            self.free.give_back(span)
        elif block.image:
            self._idle_images.setdefault(block.image, []).append(block)
        else:
            self.finished[block] = None

    def rebuild(self, tenants: Iterable[Span], epochs: tuple[int, ...]) -> None:
        """Derive all else from the blocks and their tenants. The queues are idle."""
        self._connection.driver.keep_only([x.handle for x in self.blocks if not x.image])
        self.free, self._idle_images, self.finished = FreeSpans(self._granule), {}, {}
        self.reserved = sum(block.nbytes for block in self.blocks if not block.imported)
        by_block = defaultdict(list)
        for span in tenants:
            by_block[span.block].append(span)
        for block in self.blocks:
            for span in block.cut_around(by_block[block], epochs):
                self.give_back(span)

    def take_image(self, image: Image | None, block: Block | None = None) -> Span | None:
        """An idle image: this block, or else the one that fell idle last."""
        if not (image and (idle := self._idle_images.get(image))):
            return None
        found = idle.pop(idle.index(block) if block else -1)
        if not idle:
            del self._idle_images[image]
        return found.first

    def release(self, blocks: list[Block]) -> None:
        """Give blocks back to the driver, once the queued work has finished."""
        if not blocks:
            return
        driver = self._connection.driver
        for block in blocks:
            for reference in list(block.dependents):
                if recordings := reference():
                    recordings.forget(block)
        self._connection.finish()
        for block in blocks:
            for span in block.spans() if block.cached else ():
                if span.holder is None:
                    self.free.remove(span)
            if block.image and block.idle:
                self.take_image(block.image, block)
            self.finished.pop(block, None)
            del self.blocks[block]
            self.reserved -= 0 if block.imported else block.nbytes
            handle, block.handle, block.host = block.handle, None, None
            (driver.free_image if block.image else driver.free)(handle)

    def drop_idle(self, target: int) -> None:
        """Release idle blocks, smallest first, until at most `target` bytes are reserved."""
        excess, chosen = self.reserved - target, []
        for block in sorted((x for x in self.blocks if x.idle), key=lambda x: x.nbytes):
            if excess > 0:
                chosen.append(block)
                excess -= block.nbytes
        self.release(chosen)

    def compact(self, target: int, ceiling: int) -> None:
        """Replace sparse blocks by full ones, until at most `target` bytes are reserved.

        A block and its replacement exist together for a moment, which must fit under `ceiling`.
        """
        if self.reserved <= target:
            return
        sparse = []
        for block in self.blocks:
            tenants = block.tenants()
            used = sum(span.size for span in tenants)
            if 0 < used < block.nbytes * 0.9 and not any(span.pinned for span in tenants):
                sparse.append((used, block))
        for used, block in sorted(sparse, key=lambda pair: pair[0] / pair[1].nbytes):
            if self.reserved > target and self.reserved + used <= ceiling:
                self._replace(block, used)

    def _replace(self, old: Block, used: int) -> None:
        try:
            tenants, new = old.tenants(), self.grow(used, self._granule, cached=True)
        except OutOfDeviceMemory:
            return
        offsets = [*accumulate((span.size for span in tenants[:-1]), initial=0)]
        self._connection.finish()
        for span, offset in zip(tenants, offsets, strict=True):
            self._connection.copy(0, new.handle, offset, old.handle, span.offset, span.size)
        self._connection.finish()
        for span in old.spans():
            if span.holder is None:
                self.free.remove(span)
        for span, offset in zip(tenants, offsets, strict=True):
            span.block, span.offset = new, offset
            self._moved(span)
        new.cut_around(tenants, ())
        self.free.add(*old.cut_around([], ()))
        self.release([old])
