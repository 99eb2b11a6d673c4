"""Seeded programs with reads, branches, loops and writes, against the same steps in NumPy.

All values are small whole numbers, so that no rounding can change a decision.
"""

import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import devmem
import devmem_shaders as kl
from devmem import Spec, ops

FIRST, STOP = map(int, os.environ.get("DEVMEM_FLOW_SEEDS", "0 6").split())
WEIGHTS = np.arange(16, dtype=np.float32).reshape(4, 4) % 3
SIMPLE = ("add", "product", "concat", "mask", "cut", "if", "guarded", "write", "constant", "swap")


@devmem.kernel
def bump(total: kl.Buffer) -> None:
    total[0] = total[0] + 1


def _numpy_while(condition, body, *state):
    while condition(*state):
        state = body(*state)
    return state


def _numpy_scan(step, state, rows):
    outputs = np.zeros_like(rows)
    for k, row in enumerate(rows):
        state, outputs[k] = step(state, row)
    return state, outputs


NUMPY = SimpleNamespace(
    item=int,
    cond=lambda truth, if_true, if_false, *x: (if_true if truth else if_false)(*x),
    while_loop=_numpy_while,
    scan=_numpy_scan,
    concat=np.concat,
    sum=np.sum,
    cast=lambda x, dtype: np.asarray(x).astype(dtype),
    ones=lambda: np.ones((2, 4), np.float32),
    bump=lambda x: np.add.at(x, 0, 1),
)


def on(device):
    names = "item", "cond", "while_loop", "scan", "concat", "sum", "cast"
    return SimpleNamespace(
        **{name: getattr(ops, name) for name in names},
        ones=lambda: device.tensor(NUMPY.ones()),
        bump=lambda x: bump(x, grid=1),
    )


def steps_of(rng, depth):
    names = rng.choices(SIMPLE + ("cond", "while", "scan") * 2 * bool(depth), k=rng.randint(2, 3))
    return [
        (name, *(steps_of(rng, depth - 1) for _ in range(0 if name in SIMPLE else 2)))
        for name in names
    ]


def run(lib, steps, a, b, tally):
    """a and b have any number of rows, and kernels count in `tally`."""
    for name, *inner in steps:
        a, b = step(lib, name, inner, a, b, tally)
    return a, b


def step(lib, name, inner, a, b, tally):
    def hashed(x, modulus):
        return lib.cast(lib.sum(x) + tally[0, 0], "int32") % modulus

    match name:
        case "add":
            return (a + lib.sum(b, 0) + tally[0]) % 11, b
        case "product":
            return (a @ WEIGHTS) % 7, b
        case "concat":
            return lib.concat([b[:2], a[:9]]), b
        case "mask":
            return a[a[:, 0] > 3], b
        case "cut":
            return a, b[: lib.item(hashed(a, 5))]
        case "if":
            return (b + 1, a) if lib.item(hashed(b, 3)) == 1 else (a, b * 2 % 5)
        case "guarded":
            index = hashed(a, 8)
            return ((a + tally[0][index]) % 13, b) if lib.item(index) < 4 else (a, b)
        case "write":
            lib.bump(tally.reshape(4))
            return a, b
        case "constant":
            return lib.ones(), a
        case "swap":
            return b, a
        case "cond":
            return lib.cond(
                hashed(a, 2) == 0,
                lambda x: run(lib, inner[0], x, b, tally),
                lambda x: run(lib, inner[1], b, x, tally),
                a,
            )
        case "while":

            def body(left, x, y):
                return left - 1, *run(lib, inner[0], x, y, tally)

            return lib.while_loop(lambda left, *_: left > 0, body, hashed(b, 4), a, b)[1:]

    def each(state, row):
        x, y = run(lib, inner[0], (state + row) % 9, b, tally)
        return x, (lib.sum(y, 0) + row) % 5

    return lib.scan(each, a, b[:3])


def inputs_of(seed):
    rng = np.random.default_rng(seed)
    shapes = (rng.choice([3, 3, 5, 0, 1, 8]), 4), (rng.choice([4, 4, 2, 6]), 4), (1, 4)
    return [rng.integers(0, 9, shape).astype(np.float32) for shape in shapes]


def compare(program, steps, seed):
    a, b, tally = inputs_of(seed)
    held = program.device.tensor(tally)
    results = program(a, program.device.tensor(b), held)
    expected = *run(NUMPY, steps, a, b, tally), tally
    for result, wanted in zip((*results, held), expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), wanted, f"{steps}", strict=True)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(FIRST, STOP))
def test_a_program_gives_what_numpy_gives(device, seed):
    rng = random.Random(seed)
    steps = steps_of(rng, rng.randint(1, 2))
    device = device.reopen(guarded=True) if seed % 6 == 5 else device
    options = rng.choice([{}, {}, {"memory_limit": 1 << 16}, {"precision": "float16"}])
    examples = Spec((rng.choice([3, range(9)]), 4)), Spec((4, 4)), Spec((1, 4))
    lib = on(device)
    program = devmem.compile(
        lambda a, b, tally: tuple(run(lib, steps, a, b, tally)), *examples, device=device, **options
    )
    for number in range(4):
        compare(program, steps, seed + number)
    if seed % 6 == 1:
        compare(pickle.loads(pickle.dumps(program)), steps, seed)
    with ThreadPoolExecutor(3) as threads:
        [*threads.map(lambda number: compare(program, steps, seed + number % 6), range(12))]
