"""The WebGPU driver. It has one queue, and wgpu itself puts barriers between dispatches."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import NamedTuple, TypeAlias

import numpy as np
import wgpu

from devmem.vendor import (
    Adapter,
    BuildFailed,
    Bytes,
    DeviceLost,
    Dispatch,
    Driver,
    DriverError,
    Module,
    OutOfDeviceMemory,
)
from devmem_webgpu.wgsl import Wgsl

Block: TypeAlias = wgpu.GPUBuffer
Token = Future[None]
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST


class Kernel(NamedTuple):
    pipeline: wgpu.GPUComputePipeline
    layout: wgpu.GPUBindGroupLayout


Recording = list[tuple[Dispatch, wgpu.GPUBindGroup]]


@contextmanager
def _failing_as(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (wgpu.GPUError, RuntimeError) as error:
        raise (DeviceLost if "device is lost" in str(error) else kind)(str(error)) from error


class WebGpuDriver(Driver[Block, Kernel, Token]):
    @_failing_as(DriverError)
    def __init__(self, adapter: Adapter) -> None:
        gpu = adapter.handle
        self._device: wgpu.GPUDevice = gpu.request_device_sync(required_features=["immediates"])
        self._queue = self._device.queue
        # wgpu's promises can be awaited but not polled, so a thread turns them into futures.
        self._promises: SimpleQueue[tuple[wgpu.GPUPromise[None], Token] | None] = SimpleQueue()
        threading.Thread(target=self._fulfil_tokens, daemon=True).start()

    @_failing_as(OutOfDeviceMemory)
    def allocate(self, nbytes: int, alignment: int) -> Block:
        return self._device.create_buffer(size=nbytes, usage=_USAGE)

    def free(self, block: Block) -> None:
        block.destroy()

    # WebGPU moves whole words only, so a transfer with ragged ends goes through the host.

    @_failing_as(DriverError)
    def write(self, queue: int, block: Block, offset: int, data: Bytes) -> None:
        end = offset + data.size
        head, tail = np.empty(offset % 4, np.uint8), np.empty(-end % 4, np.uint8)
        for start, neighbours in (offset - head.size, head), (end, tail):
            if neighbours.size:
                self.read(queue, block, start, neighbours)
        self._queue.write_buffer(block, offset - head.size, np.concatenate([head, data, tail]))
        self._queue.submit([])  # wgpu holds a staging copy of each write until a submission

    @_failing_as(DriverError)
    def read(self, queue: int, block: Block, offset: int, out: Bytes) -> None:
        head = offset % 4
        words = self._queue.read_buffer(block, offset - head, head + out.size + 3 & -4)
        out[:] = np.asarray(words)[head : head + out.size]

    @_failing_as(DriverError)
    def copy(self, queue: int, target: Block, to: int, source: Block, at: int, size: int) -> None:
        if to % 4 or at % 4 or size % 4:
            data = np.empty(size, np.uint8)
            self.read(queue, source, at, data)
            self.write(queue, target, to, data)
            return
        encoder = self._device.create_command_encoder()
        if source is target:  # one copy may not name a buffer twice
            between = self._device.create_buffer(size=size, usage=_USAGE)
            encoder.copy_buffer_to_buffer(source, at, between, 0, size)
            source, at = between, 0
        encoder.copy_buffer_to_buffer(source, at, target, to, size)
        self._queue.submit([encoder.finish()])

    @_failing_as(BuildFailed)
    def build(self, modules: Sequence[Module]) -> list[Kernel]:
        return [self._build(module) for module in modules]

    def _build(self, module: Module) -> Kernel:
        storage = wgpu.BufferBindingLayout(type="storage")
        entries = [
            wgpu.BindGroupLayoutEntry(binding=number, visibility="COMPUTE", buffer=storage)
            for number in range(len(module.buffers))
        ]
        layout = self._device.create_bind_group_layout(entries=entries)
        shader = self._device.create_shader_module(code=Wgsl().render(module))
        pipeline = self._device.create_compute_pipeline(
            layout=self._device.create_pipeline_layout(
                bind_group_layouts=[layout], immediate_size=4 * module.function.parameters
            ),
            compute=wgpu.ProgrammableStage(module=shader, entry_point="main"),
        )
        return Kernel(pipeline, layout)

    def launch(self, queue: int, dispatches: Sequence[Dispatch]) -> None:
        self.replay(queue, self.record(dispatches))

    @_failing_as(DriverError)
    def record(self, dispatches: Sequence[Dispatch]) -> Recording:
        """A command buffer runs only once, but bind groups can be kept."""
        return [(dispatch, self._bind(dispatch)) for dispatch in dispatches]

    def _bind(self, dispatch: Dispatch) -> wgpu.GPUBindGroup:
        entries = [
            wgpu.BindGroupEntry(
                binding=number, resource=wgpu.BufferBinding(buffer=block, offset=offset, size=size)
            )
            for number, (block, offset, size) in enumerate(dispatch.bindings)
        ]
        return self._device.create_bind_group(layout=dispatch.kernel.layout, entries=entries)

    @_failing_as(DriverError)
    def replay(self, queue: int, recording: Recording) -> None:
        encoder = self._device.create_command_encoder()
        commands = encoder.begin_compute_pass()
        for dispatch, bindings in recording:
            commands.set_pipeline(dispatch.kernel.pipeline)
            commands.set_bind_group(0, bindings)
            commands.set_immediates(0, dispatch.words, 0, len(dispatch.words))
            commands.dispatch_workgroups(dispatch.groups)
        commands.end()
        self._queue.submit([encoder.finish()])

    @_failing_as(DriverError)
    def signal(self, queue: int) -> Token:
        token: Token = Future()
        self._promises.put((self._queue.on_submitted_work_done_async(), token))
        return token

    def _fulfil_tokens(self) -> None:
        for promise, token in iter(self._promises.get, None):
            try:
                token.set_result(promise.sync_wait())
            except RuntimeError as error:
                token.set_exception(DeviceLost(str(error)))

    def wait(self, token: Token) -> None:
        token.result()

    def poll(self, token: Token) -> bool:
        if token.done():
            token.result()  # raises if the device was lost
            return True
        return False

    def close(self) -> None:
        self._promises.put(None)
        self._device.destroy()
