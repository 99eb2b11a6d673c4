"""The driver's hooks for kernels, called directly: bindings, words, barriers and recordings."""

import struct
from typing import Any

import numpy as np
from numpy.random import Generator

import devmem_shaders as kl
from devmem import Device
from devmem.vendor import Binding, Dispatch, Module, TableRow
from devmem_conformance import case, check, require
from devmem_conformance.cases._common import Array, BareDriver, bare_driver, sample
from devmem_shaders.operand import Operand

_COUNT = 1 << 15
_BYTES = 4 * _COUNT
_STEPS = 24


class _Row(Operand):
    dtype, shape, strides = np.dtype("uint32"), (_COUNT,), (1,)

    @property
    def aligned(self) -> bool:
        return True


@kl.Kernel
def _step(out: kl.Buffer, x: kl.Buffer, addend: kl.Int) -> None:
    """It reverses, so that each workgroup needs what another one wrote."""
    i = kl.index()
    out[i] = x[_COUNT - 1 - i] * 3 + addend.cast(kl.u32)


def _stepped(data: Array, addends: range) -> Array:
    for addend in addends:
        data = data[::-1] * np.uint32(3) + np.uint32(addend)
    return data


class _Stepper:
    def __init__(self, device: Device, bare: BareDriver) -> None:
        call = _step.bind([kl.fixed(_Row()), kl.fixed(_Row()), 0])
        module = Module(_step.trace(call, 1, None, device.target), device.target)
        (self._kernel,) = bare.driver.build([module])
        self._groups = module.grid.groups(_COUNT, statements=10 * _COUNT)
        self._box_words = module.grid.box_words([0], [_COUNT], self._groups)

    def dispatch(self, out: Binding, x: Binding, addend: int, barrier: bool) -> Dispatch:
        words = [addend, 0, 0, *self._box_words]  # the zeros say where each operand starts
        packed = struct.pack(f"{len(words)}i", *words)
        return Dispatch(self._kernel, (out, x), packed, self._groups, barrier)

    def chain(self, a: Any, b: Any, addends: range) -> list[Dispatch]:
        """From block a to b and back, each step after the last."""
        pair = Binding(a, 0, _BYTES), Binding(b, 0, _BYTES)
        return [
            self.dispatch(pair[1 - k % 2], pair[k % 2], addend, barrier=k > 0)
            for k, addend in enumerate(addends)
        ]


@case(quick=True)
def bindings_and_words_belong_to_their_dispatch(device: Device, rng: Generator) -> None:
    gap = max(device.limits.binding_alignment, 32)
    starts = [gap + k * (_BYTES + gap) for k in range(4)]
    expected = sample(rng, (starts[-1] + _BYTES + gap + 63) // 64 * 16, "uint32")
    with bare_driver(device) as bare:
        stepper, block = _Stepper(device, bare), bare.upload(expected)
        source, *targets = (Binding(block, start, _BYTES) for start in starts)
        dispatches = [stepper.dispatch(out, source, k, False) for k, out in enumerate(targets)]
        bare.driver.launch(0, dispatches)
        data = expected[source.offset // 4 :][:_COUNT]
        for k, out in enumerate(targets):
            expected[out.offset // 4 :][:_COUNT] = _stepped(data, range(k, k + 1))
        check.exact(bare.download(block, expected.nbytes).view(np.uint32), expected)


@case(quick=True)
def barriers_and_launches_keep_their_order(device: Device, rng: Generator) -> None:
    data = sample(rng, _COUNT, "uint32")
    with bare_driver(device) as bare:
        stepper, a, b = _Stepper(device, bare), bare.upload(data), bare.allocate(_BYTES)
        saved = bare.allocate(_BYTES)
        for first in range(0, _STEPS, 4):
            bare.driver.launch(0, stepper.chain(a, b, range(first, first + 4)))
        bare.driver.copy(0, saved, 0, a, 0, _BYTES)
        bare.driver.write(0, a, 0, data.view(np.uint8))
        bare.driver.launch(0, stepper.chain(a, b, range(2)))
        for block, steps in ((saved, _STEPS), (a, 2)):
            result = bare.download(block, _BYTES).view(np.uint32)
            check.exact(result, _stepped(data, range(steps)), f"the result of {steps} steps")


@case()
def recordings_replay_many_times(device: Device, rng: Generator) -> None:
    expected = sample(rng, _COUNT, "uint32")
    with bare_driver(device) as bare:
        stepper, a, b = _Stepper(device, bare), bare.upload(expected), bare.allocate(_BYTES)
        addends = range(4), range(10, 12)
        recordings = [bare.driver.record(stepper.chain(a, b, each)) for each in addends]
        check.exact(bare.download(a, _BYTES).view(np.uint32), expected, "a block after recording")
        for number in (0, 0, 1, 0, 1, 1, 0, 0):
            bare.driver.replay(0, recordings[number])
            expected = _stepped(expected, addends[number])
        bare.finish()
        bare.driver.discard(recordings[0])
        bare.driver.replay(0, recordings[1])
        result = bare.download(a, _BYTES).view(np.uint32)
        bare.finish()
        bare.driver.discard(recordings[1])
        check.exact(result, _stepped(expected, addends[1]))


@case()
def kernels_on_two_queues_follow_their_tokens(device: Device, rng: Generator) -> None:
    require(device.limits.queues > 1, "a second queue")
    data = sample(rng, _COUNT, "uint32")
    with bare_driver(device) as bare:
        stepper, a, b = _Stepper(device, bare), bare.upload(data), bare.allocate(_BYTES)
        for first in range(0, _STEPS, 4):
            queue = 1 - first // 4 % 2
            bare.driver.order(queue, bare.driver.signal(1 - queue))
            bare.driver.launch(queue, stepper.chain(a, b, range(first, first + 4)))
        check.exact(bare.download(a, _BYTES).view(np.uint32), _stepped(data, range(_STEPS)))


@case()
def tables_take_new_figures_at_each_launch(device: Device, rng: Generator) -> None:
    gap = max(device.limits.binding_alignment, 32)
    with bare_driver(device) as bare:
        require(bare.driver.takes_tables, "tables of launches")
        stepper, size = _Stepper(device, bare), _BYTES + 2 * gap
        a, b = bare.allocate(size), bare.allocate(size)
        first = stepper.chain(a, b, range(1))[0]
        pairs = (1, 0), (0, 1), (0, 1)
        table = bare.driver.prepare_table(
            [TableRow(first.kernel, pair, len(first.words) // 4) for pair in pairs]
        )
        for offset in (0, 2 * gap, gap):
            a, b = b, a
            data, addends = sample(rng, _COUNT, "uint32"), range(offset, offset + 3)
            bare.driver.write(0, a, offset, data.view(np.uint8))
            packed = b"".join(x.words for x in stepper.chain(a, b, addends))
            words = np.frombuffer(packed, np.int32).astype(np.int64)
            offsets = np.array([gap, offset] + [offset, gap] * 2, np.int64)
            groups = np.array([first.groups, first.groups, 0], np.int64)  # the last is left out
            bare.driver.launch_table(0, table, [a, b], offsets, words, groups)
            found = bare.download(a, _BYTES, offset=offset).view(np.uint32)
            check.exact(found, _stepped(data, addends[:2]), f"the result at offset {offset}")


@case(written={"read": False, "written": True})
def stand_ins_mean_the_array_that_was_lent_last(
    device: Device, rng: Generator, written: bool
) -> None:
    with bare_driver(device) as bare:
        stand_in = bare.driver.stand_in()
        require(stand_in is not None, "stand-ins for arrays")
        require(device.limits.writes_stand_ins or not written, "writing to stand-ins")
        stepper, block = _Stepper(device, bare), bare.allocate(_BYTES)
        source, target = (block, stand_in) if written else (stand_in, block)
        recording = bare.driver.record(stepper.chain(source, target, range(1)))
        for _ in range(2):
            data, out = sample(rng, _COUNT, "uint32"), np.zeros(_COUNT, np.uint32)
            if written:
                bare.driver.write(0, block, 0, data.view(np.uint8))
            bare.driver.lend(stand_in, out if written else data)
            bare.driver.replay(0, recording)
            found = out if written else bare.download(block, _BYTES).view(np.uint32)
            check.exact(found, _stepped(data, range(1)))
        bare.finish()
        bare.driver.discard(recording)
