"""The sample files of each format, which every later release must run.

As a script, this writes those of the present format. Never write a released format's again.
"""

import platform
from pathlib import Path

import numpy as np

import devmem

FOLDER = Path(__file__).with_name("samples")
TABLE = np.arange(40, dtype=np.float32).reshape(10, 4) % 7 - 3
WEIGHTS = np.arange(16, dtype=np.float32).reshape(4, 4) % 5 - 2
STATE = {"past": "present"}


def function(ids, past):
    from devmem import ops

    present = ops.concat([past, ops.gather(TABLE, ids) @ WEIGHTS])
    total = ops.sum(present, 0)
    (grown,) = ops.while_loop(lambda y: ops.max(y) < 100, lambda y: y * 2, abs(total) + 1)
    signed = ops.cond(ops.sum(total) > 0, lambda: grown, lambda: -grown)
    return {"signed": signed, "positive": total[total > 0], "present": present}


def own():
    """Those for this machine's architecture."""
    arm = platform.machine().lower() in ("aarch64", "arm64")
    return sorted(FOLDER.glob(f"*-{'aarch64' if arm else 'x86_64'}.devmem"))


def check(program):
    step, past = program.stateful(STATE), np.zeros((0, 4), np.float32)
    for ids in map(np.array, ([1, 2, 3], [0], [4, 4, 4, 4], [9, 7])):
        plain, past = program(ids, past), np.concatenate([past, TABLE[ids] @ WEIGHTS])
        grown = abs(total := past.sum(0)) + 1
        while grown.max() < 100:
            grown *= 2
        assert np.array_equal(plain["present"].numpy(), past)
        for results in (plain, step(ids)):
            assert np.array_equal(results["signed"].numpy(), grown if total.sum() > 0 else -grown)
            assert np.array_equal(results["positive"].numpy(), total[total > 0])
    try:
        program(np.array([10]), past)
    except devmem.errors.OutOfRange:
        return
    raise AssertionError("An index outside the table was accepted.")


def compiled(device):
    specs = devmem.Spec((range(1, 5),), "int64"), devmem.Spec((range(17), 4))
    return devmem.compile(function, *specs, device=device)


def write():
    from devmem.runtime.saved.archive import FORMAT

    cpu = devmem.device("cpu")
    for architecture, name in (("x86_64", "x86-64"), ("aarch64", "cortex-a53")):
        device = devmem.Device("cpu", 0, cpu.plugin, cpu.plugin.adapter_for(name))
        compiled(device).stateful(STATE).save(FOLDER / f"format-{FORMAT}-{architecture}.devmem")


if __name__ == "__main__":
    write()
