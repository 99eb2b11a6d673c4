"""The models that people ship, checked against ONNX Runtime and timed from arrays to arrays."""

from functools import partial
from typing import Any

import devmem
from benchmarks import runtimes
from benchmarks.harness import Bench, Prepare, Run, Table
from benchmarks.harness.table import OURS, Row
from benchmarks.zoo import CASES, Case, NotExported, agreement
from benchmarks.zoo.samples import Feed
from devmem.errors import OutOfDeviceMemory
from devmem.onnx import InferenceSession

_HALVES = "f16"
_MIB = 1 << 20


class _InHalves(list[Any]):
    """Results that are held to a wider tolerance."""


def run(bench: Bench) -> None:
    tables = [(device, bench.table("Real models", device)) for device in bench.devices]
    for name, case in CASES.items():
        if bench.seeded_weights or not bench.wants(name):
            continue
        try:
            feed = case.inputs()
            reference = runtimes.onnx_runtime_outputs(case.path, feed, bench.threads, case.fixed)
        except NotExported as error:
            for _, table in tables:
                table.omitted[name] = str(error)
            continue
        for device, table in tables:
            try:
                _measure(name, feed, reference, device, table, bench.threads)
            except OutOfDeviceMemory as error:
                table.omitted[name] = f"it does not fit. {error}"
            device.trim()


def _measure(
    name: str, feed: Feed, reference: Run, device: devmem.Device, table: Table, threads: int
) -> None:
    case, expected = CASES[name], reference()
    try:
        session = _started(case, feed, device, "float32")
    except OutOfDeviceMemory:
        raise
    except devmem.Error as error:
        table.rows.append(Row(name, problems={OURS: f"{name}: {error}"}))
        return
    peers: dict[str, Prepare] = {}
    if device.backend == "cpu":
        peers["ONNX Runtime"] = lambda: reference
        peers["OpenVINO"] = partial(runtimes.openvino_outputs, case.path, feed, threads, case.fixed)
    peers[_HALVES] = partial(_in_halves, case, feed, device)
    roughly = (
        agreement.in_scores if case.agree is agreement.as_detections else agreement.in_direction
    )

    def check(results: Any) -> None:
        (roughly if isinstance(results, _InHalves) else case.agree)(results, expected)

    table.compare(name, ours=lambda: partial(session.run, None, feed), peers=peers, check=check)
    _annotate(table.rows[-1], session, feed)


def _started(case: Case, feed: Feed, device: devmem.Device, precision: str) -> InferenceSession:
    shapes = {name: x.shape for name, x in feed.items()}
    session = InferenceSession(case.path, device=device, precision=precision, shapes=shapes)
    session.run(None, feed)
    return session


def _in_halves(case: Case, feed: Feed, device: devmem.Device) -> Run:
    session = _started(case, feed, device, "float16")
    return lambda: _InHalves(session.run(None, feed))


def _annotate(row: Row, session: InferenceSession, feed: Feed) -> None:
    """f16 raced as a peer, but is none."""
    halves, _ = row.figures.pop(_HALVES, None), row.medians.pop(_HALVES, None)
    if problem := row.problems.pop(_HALVES, None):
        row.notes["speed in f16"] = problem[:40]
    if not (seconds := row.figures.get(OURS)):
        return
    if halves:
        row.notes["speed in f16"] = f"{seconds / halves:.2f}x"
    profile = session.program.profile(**feed, repeats=1)
    operations = sum(entry.operations for entry in profile.launches)
    moved = sum(entry.bytes for entry in profile.launches)
    row.notes["of f32 peak"] = f"{operations / seconds / profile.peaks.operations:.0%}"
    row.notes["of bandwidth"] = f"{moved / seconds / profile.peaks.bytes:.0%}"
    row.notes["pool"] = f"{session.program.memory.pool_bytes / _MIB:.2f} MiB"
