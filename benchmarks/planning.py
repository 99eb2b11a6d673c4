"""The static planner's sizes and times: `python benchmarks/planning.py [FOLDER]`.

FOLDER holds instances in MiniMalloc's CSV format. One named like `A.1048576.csv` is also planned
to that capacity. Generated instances with a known optimum, and growing ones, always run.
Times are processor seconds on one core, and every plan is checked.
"""

import argparse
import itertools
import random
import re
import time
import tracemalloc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rich
from rich.table import Table

from devmem.memory.planning import Buffer, Plan, PlanNotFound, find_fault, plan, read_csv
from devmem.memory.planning.refine import load_loops

POOL = 1024
"""The optimum of the generated instances, which fill a pool of this size at every moment."""


def sliced_pool(count: int, seed: int) -> list[Buffer]:
    """The rectangle of time and bytes, cut in two again and again."""
    chance = random.Random(seed)
    parts = [(0, 1024, POOL)]
    while len(parts) < count:
        weights = [((upper - lower) * size) ** 0.7 for lower, upper, size in parts]
        [index] = chance.choices(range(len(parts)), weights)
        lower, upper, size = parts[index]
        if chance.random() < 0.5 and upper - lower > 1:
            cut = chance.randrange(lower + 1, upper)
            parts[index : index + 1] = (lower, cut, size), (cut, upper, size)
        elif size > 1:
            cut = chance.randrange(1, size)
            parts[index : index + 1] = (lower, upper, cut), (lower, upper, size - cut)
    return [Buffer(*part) for part in chance.sample(parts, len(parts))]


def refilled_pool(count: int, seed: int, alive: int = 12) -> list[Buffer]:
    """At each step a few neighbours end and others fill their hole, so no straight cut exists."""
    chance = random.Random(seed)

    def fill(hole: int, parts: int, now: int) -> list[tuple[int, int]]:
        cuts = sorted(chance.sample(range(1, hole), min(parts, hole) - 1))
        return [(now, stop - start) for start, stop in itertools.pairwise([0, *cuts, hole])]

    column, ended, now = fill(POOL, alive, 0), list[Buffer](), 0
    while len(ended) + len(column) < count:
        now += 1
        leaving = chance.randint(1, 3)
        first = chance.randrange(len(column) - leaving + 1)
        run = slice(first, first + leaving)
        ended += [Buffer(lower, now, size) for lower, size in column[run]]
        parts = min(max(chance.randint(1, 3), alive - len(column)), alive + 3 - len(column) + 1)
        column[run] = fill(sum(size for _, size in column[run]), max(parts, 1), now)
    ended += [Buffer(lower, now + 1, size) for lower, size in column]
    return chance.sample(ended, len(ended))


def scattered(count: int, mean_lifetime: float) -> list[Buffer]:
    """Random lifetimes, with sizes from 64 bytes to 1 MiB."""
    chance = np.random.default_rng(0)
    lower = chance.integers(count, size=count)
    upper = lower + 1 + chance.exponential(mean_lifetime, count).astype(int)
    size = (2 ** chance.uniform(6, 20, count)).astype(int)
    return list(map(Buffer, lower.tolist(), upper.tolist(), size.tolist()))


def largest_first(buffers: Sequence[Buffer]) -> int:
    """The pool of TensorFlow Lite's kind of planner: each buffer takes the tightest gap."""
    rows = sorted(
        (-buffer.size, buffer.lower, at, buffer.upper) for at, buffer in enumerate(buffers)
    )
    negated, lower, _, upper = np.array(rows).T
    starts, stops = np.zeros_like(lower), -negated
    for at in range(len(rows)):
        met = np.flatnonzero((lower[:at] < upper[at]) & (upper[:at] > lower[at]))
        met = met[np.argsort(starts[met])]
        edges = np.maximum.accumulate(np.concatenate([[0], stops[met]]))
        gaps = starts[met] - edges[:-1]
        roomy = np.flatnonzero(gaps >= stops[at])
        starts[at] = edges[roomy[gaps[roomy].argmin()]] if len(roomy) else edges[-1]
        stops[at] += starts[at]
    return int(stops.max())


def measure(buffers: Sequence[Buffer], **options: Any) -> tuple[Plan, float]:
    started = time.process_time()
    result = plan(buffers, **options)
    seconds = time.process_time() - started
    if fault := find_fault(buffers, result.offsets):
        raise SystemExit(f"Invalid plan: {fault}")
    return result, seconds


def describe(result: Plan, seconds: float) -> str:
    return f"{result.size / result.lower_bound:.4f}{'*' * result.optimal} {seconds:.3f} s"


def from_files(folder: Path, time_limit: float) -> Table:
    headings = "Instance", "Buffers", "Largest first", "Heuristic", "Search", "Fits capacity"
    table = Table(*headings, title="Pool / bound (* proved optimal)")
    for path in sorted(folder.glob("*.csv")):
        buffers = read_csv(path)
        heuristic, seconds = measure(buffers, time_limit=0)
        fitted = ""
        if named := re.fullmatch(r".*\.(\d+)", path.stem):
            try:
                fitted = (
                    f"{measure(buffers, capacity=int(named[1]), time_limit=time_limit)[1]:.3f} s"
                )
            except PlanNotFound:
                fitted = "not found"
        table.add_row(
            path.stem,
            f"{len(buffers):,}",
            f"{largest_first(buffers) / heuristic.lower_bound:.4f}",
            describe(heuristic, seconds),
            describe(*measure(buffers, time_limit=time_limit)),
            fitted,
        )
    return table


def with_known_optimum(seeds: int = 10) -> Table:
    headings = "Family", "Buffers", "Largest first", "Solved in 1 s", "Mean", "Worst"
    table = Table(*headings, title="Pool / optimum")
    for family, count in itertools.product((sliced_pool, refilled_pool), (100, 300, 1000)):
        instances = [family(count, seed) for seed in range(seeds)]
        ratios = [measure(buffers)[0].size / POOL for buffers in instances]
        table.add_row(
            family.__name__,
            f"{count:,}",
            f"{np.mean([largest_first(buffers) for buffers in instances]) / POOL:.3f}",
            f"{ratios.count(1)} of {seeds}",
            f"{np.mean(ratios):.3f}",
            f"{max(ratios):.3f}",
        )
    return table


def growth() -> Table:
    headings = "Buffers", "Mean lifetime", "Heuristic", "Search for 1 s", "Peak memory"
    table = Table(*headings, title="Growth")
    for count in (30_000, 300_000):
        for lifetime in (50, count // 4):
            buffers = scattered(count, lifetime)
            cells = [describe(*measure(buffers, time_limit=limit)) for limit in (0, 1)]
            tracemalloc.start()
            plan(buffers)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            table.add_row(f"{count:,}", f"{lifetime:,}", *cells, f"{peak / 2**20:.0f} MiB")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--time-limit", type=float, default=9.5, help="for each file")
    options = parser.parse_args()
    print(f"Loading the compiled loops took {load_loops():.2f} s.")
    if options.folder:
        rich.print(from_files(options.folder, options.time_limit))
    rich.print(with_known_optimum())
    rich.print(growth())


if __name__ == "__main__":
    main()
