"""Guards name each deliberate fault, its tensor, its operator and the line that allocated."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
import devmem_shaders as kl
from devmem import Device, Tensor, errors
from devmem_conformance import case, check

_LENGTH = 100
_DATA = np.arange(_LENGTH, dtype=np.int32)
_MODES = ["eager", "program"]


@devmem.kernel
def _shifted_sum(
    out: kl.Buffer, a: kl.Buffer, b: kl.Buffer, c: kl.Buffer, to: kl.Int, at: kl.Int
) -> None:
    """It takes all of four bindings, and is right only if `to` and `at` are 0."""
    i, one = kl.index(), c[1]  # read from memory, so that no check before the run can know it
    out[i + to * one] = a[i + at * one] + b[i] + c[i]


@devmem.kernel
def _follow(out: kl.Buffer, links: kl.Buffer) -> None:
    """Data decides where it reads, and so do its own writes."""
    i = kl.index()
    links[i] = links[i] + 1
    out[i] = (out[links[i] + _LENGTH] + 1).cast(kl.u8)


@devmem.kernel
def _chase(count: kl.Buffer, a: kl.Buffer, b: kl.Buffer, c: kl.Buffer) -> None:
    """The data of all four bindings steers it, which leaves the probe none of its own."""
    with kl.when(c[b[a[kl.index()]]] >= 0):
        turn = count.atomic_add(0, 1)
        count[1 + turn] = turn


@devmem.kernel
def _add_vectors(out: kl.Buffer, x: kl.Buffer, count: kl.Int) -> None:
    i = 16 * kl.index() + 3
    out.store(i, x.load(i, 16, count=count - i) + 1, count=count - i)


@contextmanager
def _guarded(device: Device) -> Iterator[Device]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", errors.LeakWarning)
        with device.reopen(guarded=True, bindings=4) as own:
            yield own


def _here() -> str:
    return rf"allocated at \S*guards.py:{sys._getframe(1).f_lineno}\b"


def _run(mode: str, function: Callable[..., Any], x: Tensor) -> Any:
    return (function if mode == "eager" else devmem.compile(function, x))(x)


@case(quick="first", mode=_MODES)
def stray_accesses_are_named_and_stopped(device: Device, mode: str) -> None:
    lines: dict[str, str] = {}

    def faulty(x: Tensor, to: int, at: int, grid: int) -> Tensor:
        first, lines["first"] = own.empty(_LENGTH, "int32"), _here()
        second, lines["second"] = own.empty(_LENGTH, "int32"), _here()
        _shifted_sum(first, x, x, x, 0, 0, grid=grid)
        _shifted_sum(second, first, x, x, to, at, grid=_LENGTH)
        result = own.empty(_LENGTH, "int32")
        _shifted_sum(result, second, x, x, 0, 0, grid=_LENGTH)
        return result

    with _guarded(device) as own:
        x = own.tensor(_DATA)
        check.exact(_run(mode, lambda x: faulty(x, 0, 0, _LENGTH), x), 7 * _DATA)
        for arguments, kind, what, tensor, verdict in (
            ((1, 0, 100), errors.OutOfBounds, "writes element 100", "second", "an overrun"),
            ((-1, 0, 100), errors.OutOfBounds, "writes element -1", "second", "an underrun"),
            ((0, 1, 100), errors.OutOfBounds, "reads element 100", "first", "an overrun"),
            ((1 << 30, 0, 100), errors.OutOfBounds, "writes element 1,073", "second", "an overrun"),
            ((0, 0, 99), errors.UnwrittenRead, "reads element 99", "first", "never written"),
        ):
            message = rf"shifted_sum \(operator .*{what}.*int32\[100\], {lines[tensor]}.*{verdict}"
            with check.raises(kind, message):
                _run(mode, lambda x, arguments=arguments: faulty(x, *arguments), x)
        check.exact(x, _DATA, "a neighbour")


@case(lifetimes=["offset", "blob"])
def use_after_a_lifetime_is_named(device: Device, lifetimes: str) -> None:
    with _guarded(device) as own:
        group, x = devmem.MemoryManager(own, lifetimes).group(), own.tensor(_DATA)
        early, line = group.manage(_LENGTH, "int32", name="early"), _here()
        group.end(early)
        late = group.manage(_LENGTH, "int32", name="late")
        group.end(late)
        with group:
            for tensor in (early, late, early, late):
                _shifted_sum(tensor, x, x, x, 0, 0, grid=_LENGTH)
                check.exact(tensor, 3 * _DATA)
            with check.raises(errors.UseAfterLifetime, f"shifted_sum.*early, {line}.*gone to late"):
                _shifted_sum(x, early, late, late, 0, 0, grid=_LENGTH)
        with group, check.raises(errors.UnwrittenRead, "of late"):  # nothing survives a release
            late.numpy()


@case()
def places_that_depend_on_data_are_checked(device: Device, rng: Generator) -> None:
    order = rng.permutation(_LENGTH).astype(np.int32)
    with _guarded(device) as own:
        out, links = own.tensor(np.tile(_DATA, 2).astype(np.uint8)), own.tensor(order - 1)
        _follow(out, links, grid=_LENGTH)
        check.exact(out.numpy()[:_LENGTH], (order + 1).astype(np.uint8))
        with check.raises(errors.OutOfBounds, "follow.*reads element 200 of"):
            _follow(out, links, grid=_LENGTH)
        check.exact(links, order, "what the stopped kernel would have changed")


@case()
def a_kernel_that_every_binding_steers_is_checked(device: Device) -> None:
    with _guarded(device) as own:
        count = own.tensor(np.zeros(1 + _LENGTH, np.int32))
        a, b, c = (own.tensor(_DATA) for _ in range(3))
        _chase(count, a, b, c, grid=_LENGTH)
        check.exact(count, np.append(_LENGTH, _DATA).astype(np.int32))
        with check.raises(errors.OutOfBounds, "chase.*writes element 101 of"):
            _chase(count, a, b, c, grid=1)


@case()
def each_lane_of_a_vector_is_checked(device: Device) -> None:
    with _guarded(device) as own:
        x, out = own.empty(_LENGTH, "uint8"), own.empty(_LENGTH, "uint8")
        x.region.subregion(3, 62).copy_from(own.tensor(np.zeros(62, np.uint8)).region)
        _add_vectors(out, x, 65, grid=7)
        check.exact(out.region.subregion(3, 62).view(62, "uint8"), np.ones(62, np.uint8))
        with check.raises(errors.UnwrittenRead, "The host.* reads element 62 of"):
            out.region.subregion(3, 63).view(63, "uint8").numpy()
        with check.raises(errors.UnwrittenRead, "add_vectors.* reads element 65 of"):
            _add_vectors(out, x, 66, grid=7)
        x.region.write(bytes(_LENGTH))
        with check.raises(errors.OutOfBounds, "reads element 100 of"):
            _add_vectors(out, x, 101, grid=7)


@devmem.kernel
def _keep_lanes(out: kl.Buffer, x: kl.Buffer, count: kl.Int) -> None:
    lanes = kl.join([kl.constant(k, kl.i32) for k in range(8)])
    out.store(0, kl.select(lanes < count, x.load(28, 8), 0))


@case()
def discarded_lanes_may_be_unwritten(device: Device) -> None:
    with _guarded(device) as own:
        x, out = own.empty(_LENGTH, "int32"), own.empty(8, "int32")
        x.region.write(_DATA[:34])
        _keep_lanes(out, x, 6, grid=1)
        check.exact(out, np.array([28, 29, 30, 31, 32, 33, 0, 0], np.int32))
        with check.raises(errors.UnwrittenRead, "reads element 34 of"):
            _keep_lanes(out, x, 7, grid=1)


@devmem.kernel
def _extend(out: kl.Buffer, x: kl.Buffer, count: kl.Int) -> None:
    out[kl.index() + count] = x[kl.index()] + count


@case()
def a_tensor_may_be_completed_from_itself(device: Device) -> None:
    with _guarded(device) as own:
        x = own.empty(_LENGTH, "int32")
        x.region.write(_DATA[:50])
        with check.raises(errors.UnwrittenRead, "reads element 50 of"):
            _extend(x, x, 49, grid=51)  # another invocation writes it, in no certain order
        _extend(x, x, 50, grid=50)
        check.exact(x, _DATA)


@devmem.kernel
def _neighbours(out: kl.Buffer, x: kl.Buffer) -> None:
    i = kl.index()
    out[i] = x[kl.maximum(i - 77, 0)] + x[kl.minimum(i + 77, x.shape[0] - 1)]


@case()
def bands_are_checked_and_raise_no_false_alarm(device: Device) -> None:
    def chain(x: Tensor, missing: int = 0) -> Tensor:
        for grid in (x.size, x.size - missing, x.size):
            x, before = own.empty(x.shape, x.dtype), x
            _neighbours(x, before, grid=grid)
        return x

    expected = data = np.arange(20_000, dtype=np.int32)
    for _ in range(3):
        expected = expected[np.maximum(data - 77, 0)] + expected[np.minimum(data + 77, data[-1])]
    with _guarded(device) as own:
        banded = devmem.compile(chain, data, device=own, memory_limit=data.nbytes // 2)
        check.exact(banded(data), expected)
        faulty = devmem.compile(lambda x: chain(x, 1), data, device=own, memory_limit=40_000)
        with check.raises(errors.UnwrittenRead, "neighbours.*element 19,999 of band of"):
            faulty(data)


@case(quick=True)
def leaks_are_named_at_close(device: Device) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("error", errors.LeakWarning)
        with device.reopen(guarded=True) as own:
            own.empty(7)
        own = device.reopen(guarded=True)
        kept, line = own.empty((3, 5)), _here()
        with check.raises(errors.LeakWarning, rf"bytes in tensor float32\[3, 5\], {line}"):
            own.close()
    with check.raises(errors.InvalidState, "closed"):
        kept.region.read()
