"""Random graphs on both sides of their conditions. DEVMEM_SIZE_ROUNDS=20 runs 20 times as many."""

import itertools
import os

import numpy as np
import pytest

import devmem
from devmem.compiler.family import Family
from devmem.runtime.matching import flattened
from devmem_conformance.cases.programs._graphs import CHANNELS, RandomGraph
from devmem_conformance.cases.programs.sizes import compare_with_eager_calls, limited

ROUNDS = int(os.environ.get("DEVMEM_SIZE_ROUNDS", "1"))
LARGEST = 3, CHANNELS, 60, 60
AXES = 0, 2, 3


def verdicts(program, shape):
    given = flattened([(shape, np.dtype("f4"), True)])
    families = [x for x in program.variants if isinstance(x, Family)]
    return [(values := x.pattern.symbols(given)) and x.refusal(values) for x in families]


def borders(program, shape):
    """Neighbouring shapes between which a recorded condition changes."""
    for axis in AXES:
        line = [(*shape[:axis], n, *shape[axis + 1 :]) for n in range(LARGEST[axis] + 1)]
        seen = set()
        for pair in itertools.pairwise(line):
            before, after = (tuple(verdicts(program, each)) for each in pair)
            if before != after and (before, after) not in seen:
                seen.add((before, after))
                yield from pair


def check(device, rng, share):
    graph, largest = RandomGraph(rng, 5), devmem.Spec(LARGEST)
    if share:
        program, limit = limited(graph, largest, device, share)
    else:
        program, limit = devmem.compile(graph, largest, device=device), np.inf
    shapes = [(2, CHANNELS, *rng.integers(2, 60, 2).tolist()) for _ in range(3)]
    for shape in itertools.chain(shapes, borders(program, shapes[0]), [(3, CHANNELS, 2, 2)]):
        compare_with_eager_calls(program, graph, rng.integers(-3, 4, shape).astype("f4"))
        assert program.memory.pool_bytes <= limit


@pytest.mark.long
@pytest.mark.parametrize("number", range(2 * ROUNDS))
def test_results_equal_eager_calls(device, number):
    """Every other graph has a limit, and every fourth has guards."""
    rng = np.random.default_rng(number)
    with device.reopen(guarded=number % 4 == 3) as where:
        check(where, rng, rng.uniform(0.2, 1) if number % 2 else None)
