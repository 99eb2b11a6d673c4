"""Drivers that mishandle memory, queues or dispatches."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from devmem.vendor import Adapter, Bytes, Dispatch
from devmem_conformance.broken.simulator import Block, Simulator, Token


class IgnoresWriteOffset(Simulator):
    caught_by = "memory/regions/write_changes_only_its_range"

    def write(self, queue: int, block: Block, offset: int, data: Bytes) -> None:
        super().write(queue, block, 0, data)


class ReadsFromWordBoundary(Simulator):
    caught_by = "memory/regions/read_gives_its_range"

    def read(self, queue: int, block: Block, offset: int, out: Bytes) -> None:
        super().read(queue, block, offset & -4, out)


class WritesPastTheEnd(Simulator):
    caught_by = "memory/regions/write_changes_only_its_range"

    def write(self, queue: int, block: Block, offset: int, data: Bytes) -> None:
        super().write(queue, block, offset, np.pad(data, (0, -data.size % 4)))


class CopiesOnlyWholeWords(Simulator):
    caught_by = "memory/sequences/memory_follows_the_model[tiny]"

    def copy(self, queue: int, target: Block, to: int, source: Block, at: int, size: int) -> None:
        super().copy(queue, target, to, source, at, size & -4)


class KeepsTheCallersData(Simulator):
    caught_by = "memory/hooks/write_is_done_with_its_data"

    def write(self, queue: int, block: Block, offset: int, data: Bytes) -> None:
        self.transfer(queue, block.memory[offset : offset + data.size], data)


class LosesWritesOnUnmap(Simulator):
    """The host's view follows the device, but what the host writes never goes back."""

    caught_by = "memory/regions/map_shows_and_publishes_bytes"

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self._views: list[tuple[Bytes, Block]] = []

    def host_view(self, block: Block) -> Bytes:
        self._views.append((block.memory[: block.size].copy(), block))
        return self._views[-1][0]

    def wait(self, token: Token) -> None:
        super().wait(token)
        for view, block in self._views:
            view[:] = block.memory[: block.size]


class IgnoresAlignment(Simulator):
    caught_by = "memory/allocation/blocks_start_at_aligned_addresses"

    def allocate(self, nbytes: int, alignment: int) -> Block:
        return super().allocate(nbytes, min(alignment, 4096))


class _SubAllocates(Simulator):
    """Blocks lie one after the other in a heap."""

    overlap = 0

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self.heap, self.top = super().allocate(16 << 20, 1 << 21).memory, 0

    def allocate(self, nbytes: int, alignment: int) -> Block:
        start = self.top + -self.top % alignment
        self.top = start + nbytes - self.overlap
        return Block(self.heap[start:], nbytes)


class OverlapsAllocations(_SubAllocates):
    caught_by = "memory/allocation/blocks_do_not_overlap"
    overlap = 64


class FreesLikeAStack(_SubAllocates):
    """Freeing a block also frees, early, all that were allocated after it."""

    caught_by = "memory/allocation/freeing_a_block_leaves_the_others"

    def free(self, block: Block) -> None:
        self.top = self.address(block) - self.heap.ctypes.data


class FreesBeforeWorkEnds(Simulator):
    """Its `wait` returns at once, so blocks are freed under their queued work."""

    caught_by = "memory/allocation/freed_bytes_outlast_their_queued_work"

    def wait(self, token: Token) -> None:
        pass


class Leaks(Simulator):
    caught_by = "memory/allocation/freed_memory_comes_back"

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self._forgotten: list[Block] = []

    def free(self, block: Block) -> None:
        self._forgotten.append(block)


class WritesAheadOfTheQueue(Simulator):
    caught_by = "memory/hooks/a_queue_keeps_its_order"

    def write(self, queue: int, block: Block, offset: int, data: Bytes) -> None:
        block.memory[offset : offset + data.size] = data


class IgnoresOtherQueues(Simulator):
    caught_by = "memory/hooks/a_token_orders_another_queue"

    def order(self, queue: int, token: Token) -> None:
        pass


class ServesOneThread(Simulator):
    """Like a GL context, it silently drops calls from other threads."""

    caught_by = "memory/hooks/any_thread_may_call"

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self._owner = threading.current_thread()

    def transfer(self, queue: int, target: Bytes, source: Bytes) -> None:
        if threading.current_thread() is self._owner:
            super().transfer(queue, target, source)


class IgnoresBindingOffset(Simulator):
    caught_by = "kernels/dispatch/bindings_and_words_belong_to_their_dispatch"

    def launch(self, queue: int, dispatches: Sequence[Dispatch]) -> None:
        for dispatch in dispatches:
            bindings = tuple(binding._replace(offset=0) for binding in dispatch.bindings)
            super().launch(queue, [dispatch._replace(bindings=bindings)])


class SharesOneArgumentBuffer(Simulator):
    caught_by = "kernels/dispatch/bindings_and_words_belong_to_their_dispatch"

    def launch(self, queue: int, dispatches: Sequence[Dispatch]) -> None:
        super().launch(queue, [each._replace(words=dispatches[-1].words) for each in dispatches])


class ReordersLaunches(Simulator):
    caught_by = "kernels/dispatch/barriers_and_launches_keep_their_order"

    def launch(self, queue: int, dispatches: Sequence[Dispatch]) -> None:
        super().launch(queue, [each._replace(barrier=False) for each in dispatches])


class DropsTheLastWorkgroup(Simulator):
    caught_by = "kernels/limits/every_workgroup_of_a_long_row_runs"

    def launch(self, queue: int, dispatches: Sequence[Dispatch]) -> None:
        super().launch(queue, [x._replace(groups=max(x.groups - 1, 1)) for x in dispatches])


class ReplaysOnlyOnce(Simulator):
    caught_by = "kernels/dispatch/recordings_replay_many_times"

    def record(self, dispatches: Sequence[Dispatch]) -> Any:
        return [dispatches]

    def replay(self, queue: int, recording: Any) -> None:
        if recording:
            self.launch(queue, recording.pop())
