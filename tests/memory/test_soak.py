"""Host and device memory stay flat. `DEVMEM_SOAK=1` runs it at full length; `-s` shows figures."""

import gc
import os

import numpy as np
import psutil
from probes import plus_two

import devmem

FULL = bool(os.environ.get("DEVMEM_SOAK"))
OPERATIONS, RECONFIGURATIONS = (100_000, 1_000) if FULL else (1_500, 60)
WARM_UP = (30_000, 300) if FULL else (1_000, 40)
"""It builds the kernels, and fills the bounded caches of shapes and recordings."""
LONGEST = 20_000


def _mixed_work(device, program, rng, operations, reconfigurations):
    live = [device.tensor(np.zeros(LONGEST, np.int32)) for _ in range(8)]
    recent = live[0]
    for step in range(operations):
        kind, first, second = rng.integers(8, size=3)
        x = live[first]
        if step % (operations // reconfigurations) == 0:
            length = 4 * rng.integers(2, LONGEST // 4)
            recent = device.tensor(np.full(length, step, np.int32))
            assert (program(recent).numpy() == step + 4).all()
        with device.queue(second % 2):
            if kind < 2:
                live[first] = device.tensor(np.zeros(1000 * rng.integers(1, 21), np.int32))
            elif kind == 2:
                live[first] = plus_two(x)
            elif kind == 3:
                program(recent)
            elif kind == 4:
                x.region.copy_from(live[second].region.subregion(0, 400))
            elif kind == 5:
                x.region.subregion(3, 101).read()
            elif kind == 6:
                with x.map() as host:
                    host[0] = step
            elif step % 50:
                device.allocate(rng.integers(300_000)).free()
            else:
                device.trim()


def test_memory_stays_flat(device):
    rng, samples = np.random.default_rng(0), []
    with device.reopen() as own:
        program = devmem.compile(lambda x: plus_two(plus_two(x)), own.empty(LONGEST, "int32"))
        program(np.zeros(LONGEST, np.int32))
        _mixed_work(own, program, rng, *WARM_UP)
        for part in range(5):
            if part:
                _mixed_work(own, program, rng, OPERATIONS // 4, RECONFIGURATIONS // 4)
            own.trim()
            gc.collect()
            stats, resident = own.stats(), psutil.Process().memory_info().rss
            samples.append((stats.reserved, resident, len(gc.get_objects())))
        reserved, resident, objects = zip(*samples, strict=True)
        print(f"\n{own.id}: {reserved=} {stats.peak_reserved=} {resident=} {objects=}")
    assert len(set(reserved)) == 1
    assert stats.peak_reserved < 3 << 20
    assert resident[-1] - resident[0] < 8 << 20
    assert objects[-1] - objects[0] < 1000
