"""New shapes and states under interrupts, threads, forks and pickling."""

import gc
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from probes import run_script
from test_interrupts import disturb, interrupt, points_of

import devmem
from devmem import Spec, ops

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*test_interrupts.Timeout")


def centred(x):
    return x * x.shape[0] - ops.sum(x * 2, 0) / 2


def check(program, rows):
    x = np.arange(rows * 2, dtype=np.float32).reshape(rows, 2) % 7
    assert np.array_equal(program(x).numpy(), x * rows - x.sum(0))


def require_nothing_lost(device):
    gc.collect()
    device.eager.clear()
    device.trim()
    assert (device.stats().in_use, device.stats().reserved) == (0, 0)


def test_an_exception_at_any_point_of_a_call_with_a_new_shape(cpu):
    with cpu.reopen() as device:
        programs = [devmem.compile(centred, Spec((range(2, 1 << 20), 2)), device=device)]
        rows = itertools.count(2, 16)

        def work():
            check(programs[0], next(rows))

        work(), work(), work()
        assert sum(disturb(work, point, interrupt, work) for point in points_of(work)) > 200
        programs.clear()
        require_nothing_lost(device)


def test_an_exception_while_generalising(cpu, request):
    programs = []

    def start():
        programs[:] = [devmem.compile(centred, Spec((3, 2)), device=cpu)]

    def work():
        check(programs[0], 5)

    start(), work(), start()
    ours = ("on_demand.py", "family.py", "loaded.py", "variants.py", "table.py", "pools.py")
    points = [x for x in points_of(work) if x[0].co_filename.endswith(ours)]
    for point in points[:: 1 if request.config.getoption("full") else 7]:
        start()
        disturb(work, point, interrupt, lambda: [check(programs[0], n) for n in (5, 9, 3)])
    assert len(points) > 200


def test_an_exception_leaves_a_state_as_before_the_call_or_after_it(cpu):
    def function(x, past, total):
        return ops.concat([past, x]), total + ops.sum(x)

    with cpu.reopen() as device:
        examples = Spec(2000), Spec(3), Spec(())
        steps = [
            devmem.compile(function, *examples, device=device).stateful({"past": 0, "total": 1})
        ]
        x = np.ones(2000, np.float32)

        def start():
            steps[0].reset()
            steps[0](x), steps[0](2 * x)

        def work():
            steps[0](3 * x), steps[0](4 * x)  # one of which moves it

        def verify():
            steps[0](9 * x)
            past, total = steps[0].state.values()
            assert past[::2000].tolist() in ([1, 2, 9], [1, 2, 3, 9], [1, 2, 3, 4, 9])
            assert total == past.sum()

        start(), work(), start()
        for point in (points := points_of(work)):
            start()
            disturb(work, point, interrupt, verify)
        assert len(points) > 200
        steps.clear()
        require_nothing_lost(device)


def test_many_threads_bring_many_shapes(device, compiles):
    program = devmem.compile(centred, Spec((3, 2)), device=device)

    def run(first):
        for rows in range(first, 200, 8):
            check(program, rows)
            check(lambda x: ops.relu(program(device.tensor(x)) + 1e4) - 1e4, rows)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(run, range(1, 9)))
    assert len(compiles) <= 2


def test_a_pickled_program_keeps_its_ranges(cpu, compiles):
    program = pickle.loads(pickle.dumps(devmem.compile(centred, Spec((range(1, 50), 2)))))
    for rows in (1, 49, 7):
        check(program, rows)
    assert not compiles


def test_a_forked_child_has_new_shapes_and_a_state_of_its_own():
    script = """
        import os, numpy as np, devmem
        from devmem import Spec, ops
        program = devmem.compile(lambda x, p: ops.concat([p, x]), Spec(2), Spec(3), device="cpu")
        step = program.stateful({"p": 0})
        for k in (1, 2, 3):
            step(np.full(2, k, "f4"))
        child = os.fork()
        if child:
            os.waitpid(child, 0)
        step(np.full(2, 5 if child else 4, "f4"))
        print(step.state["p"].sum(), flush=True)
        child or os._exit(0)
    """
    assert run_script(script).split() == ["20.0", "22.0"]
