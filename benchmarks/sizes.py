"""Shapes that change on every call, beside ONNX Runtime: their time, and the growth they cause."""

import gc
import logging
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import devmem
from benchmarks import zoo
from benchmarks.harness import Bench, Table, WrongResult
from benchmarks.harness.table import OURS, Row
from benchmarks.harness.timing import wait_until_idle
from benchmarks.runtimes.with_onnxruntime import session
from benchmarks.zoo import agreement, samples
from benchmarks.zoo.cases import embedding_inputs
from benchmarks.zoo.samples import Feed
from devmem.demo import networks
from devmem.onnx import InferenceSession

_PEER = "ONNX Runtime"
_EARLIER_SHAPES = 5
_ROUNDS = 2
_MIB = 1 << 20
_SETTLED, _MANY = 50, 5000


class Stream(NamedTuple):
    name: str
    count: int
    model: Callable[[], Path]
    sizes: Sequence[Any]
    """All that may come. None comes twice."""
    feed: Callable[[Any], Feed]
    options: Mapping[str, Any] = {}
    """For our session alone."""

    def feeds(self, count: int) -> Iterator[Feed]:
        order = np.random.default_rng(0).permutation(len(self.sizes))[:count]
        return (self.feed(self.sizes[k]) for k in order)


def _sentences(size: tuple[int, int]) -> Feed:
    batch, length = size
    return {name: x.repeat(batch, 0) for name, x in embedding_inputs(length, length).items()}


def _noise(size: tuple[int, int]) -> Feed:
    return {"image": np.random.default_rng(size).standard_normal((1, 3, *size), np.float32)}


def _streams(bench: Bench) -> list[Stream]:
    resnet = partial(networks.model_path, "resnet18", seeded=bench.seeded_weights)
    minilm = partial(zoo.path, "minilm")

    def grid(*bounds: int) -> list[Any]:
        return [*product(range(*bounds), repeat=2)]

    def ocr(part: str, count: int, what: str, sizes: Sequence[Any]) -> Stream:
        model, name = partial(zoo.path, f"ppocr_{part}"), f"PP-OCR, {count} {what}"
        return Stream(name, count, model, sizes, lambda size: {"x": samples.page(*size)})

    tight = {"shapes": {"image": (1, 3, *[range(160, 400)] * 2)}, "memory_limit": 4 * _MIB}
    streams = [
        Stream("ResNet-18, 30 picture sizes", 30, resnet, grid(160, 400), _noise),
        Stream(
            "ResNet-18, 30 sizes of a range, in 4 MiB", 30, resnet, grid(160, 400), _noise, tight
        ),
        Stream(f"ResNet-18, {_MANY:,} small sizes", _MANY, resnet, grid(24, 100), _noise),
        Stream("MiniLM, 200 lengths", 200, minilm, [*product([1], range(4, 209))], _sentences),
        ocr("recognition", 100, "line widths", [*product([48], range(64, 960))]),
        ocr("detection", 30, "page sizes", grid(320, 800, 32)),
    ]
    return [
        x
        for x in streams
        if bench.wants(x.name) and (x.model is resnet or not bench.seeded_weights)
    ]


def run(bench: Bench) -> None:
    for device in bench.devices:
        streams = bench.table(f"New shapes, after {_EARLIER_SHAPES} others", device)
        growth = bench.table(f"Growth after the first {_SETTLED} shapes", device, unit="MiB")
        for stream in _streams(bench):
            if stream.count == _MANY:
                _grow(stream, device, growth, bench.threads)
            else:
                streams.rows.append(_flow(stream, device, bench.threads))


@contextmanager
def _compiles() -> Iterator[list[logging.LogRecord]]:
    """Collect devmem's reports of compiling during a call."""
    logger, handler = logging.getLogger("devmem"), BufferingHandler(capacity=1 << 30)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _seconds(runner: Any, feed: Feed) -> float:
    start = time.perf_counter()
    runner.run(None, feed)
    return time.perf_counter() - start


def _flow(stream: Stream, device: devmem.Device, threads: int) -> Row:
    """Each round starts new sessions. A shape runs twice in a row: as new, and then as known."""
    feeds, path = [*stream.feeds(_EARLIER_SHAPES + stream.count)], stream.model()
    starts = {
        OURS: partial(InferenceSession, path, device=device, **stream.options),
        _PEER: partial(session, path, threads),
    }
    runners, times, compiled = {}, {name: [] for name in starts}, 0
    for _, (name, start) in product(range(_ROUNDS), starts.items()):
        runner = runners[name] = start()
        for feed in feeds[:_EARLIER_SHAPES]:
            runner.run(None, feed)
        wait_until_idle()
        with _compiles() as reports:
            twice = [[_seconds(runner, x), _seconds(runner, x)] for x in feeds[_EARLIER_SHAPES:]]
        times[name].append(twice)
        compiled = max(compiled, len(reports))
    pool_bytes = 0
    try:
        for feed in feeds:
            agreement.elementwise(*(runner.run(None, feed) for runner in runners.values()))
            pool_bytes = max(pool_bytes, runners[OURS].program.memory.pool_bytes)
    except WrongResult as error:
        return Row(stream.name, problems={OURS: f"wrong result: {error}"})
    totals = {name: float(np.sum(rounds, 1)[:, 0].min()) for name, rounds in times.items()}
    new, known = np.min(times[OURS], 0).T
    notes = {
        "new over known": f"{new.sum() / known.sum() - 1:+.1%}",
        "median": f"{statistics.median(new - known) * 1e3:+.3f} ms",
        "compiles": str(compiled),
        "largest pool": f"{pool_bytes / _MIB:.1f} MiB",
    }
    return Row(stream.name, totals, notes=notes)


def _grow(stream: Stream, device: devmem.Device, table: Table, threads: int) -> None:
    """The largest size is among the first, since a pool may grow for it."""

    def resident() -> float:
        gc.collect()
        return psutil.Process().memory_info().rss / _MIB

    def kernels() -> int:
        return len({step.kernel for each in ours.program.executables() for step in each.steps})

    ours, theirs = InferenceSession(stream.model(), device=device), session(stream.model(), threads)
    growth, counts = {}, []
    for runner in ours, theirs:
        for number, feed in enumerate(stream.feeds(stream.count), 1):
            runner.run(None, feed)
            if number == _SETTLED:
                runner.run(None, stream.feed(stream.sizes[-1]))
                before = resident()
            if runner is ours and number in (_SETTLED, stream.count // 10, stream.count):
                counts.append(f"{kernels()} at {number:,}")
        growth[runner] = round(resident() - before, 1)
    notes = {_PEER: f"{growth[theirs]} MiB", "kernels": ", ".join(counts)}
    table.add(stream.name, ours=growth[ours], peers={}, notes=notes)
