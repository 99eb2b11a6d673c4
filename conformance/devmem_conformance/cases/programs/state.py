"""`stateful`: results feed the next call, and stay on the device."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, Spec, Tensor, ops
from devmem.errors import InvalidArgument, ShapeError
from devmem_conformance import case, check
from devmem_conformance.cases._common import sample


def _cached(weights: Any) -> Any:
    def step(x: Tensor, past: Tensor) -> dict[str, Tensor]:
        present = ops.concat([past, x @ weights], axis=1)
        return {"total": ops.sum(present, 1), "present": present}

    return step


@case(quick="first", examples={"plain": (3, 5), "ranges": (range(1, 5), range(200))})
def a_cache_grows_without_a_copy_of_its_past(
    device: Device, rng: Generator, examples: tuple[Any, Any]
) -> None:
    weights, (new, old) = sample(rng, (8, 8)), examples
    program = devmem.compile(_cached(weights), Spec((2, new, 8)), Spec((2, old, 8)), device=device)
    step = program.stateful({"past": "present"})
    for lengths in ([4, *[1] * 100], [2, 3, 1]):
        rows = [sample(rng, (2, length, 8)) for length in lengths]
        totals = [step(x)["total"] for x in rows]
        expected = np.concatenate(rows, 1) @ weights
        check.close(step.state["past"], expected)
        check.close(totals[-1], expected.sum(1))
        check.close(totals[0], expected[:, : lengths[0]].sum(1))
        memory = step.program.memory
        check.that(memory.io_bytes + memory.pool_bytes < expected.nbytes + 4096, f"{memory}")
        step.reset()


@case()
def a_recurrent_state_can_be_read_and_put_back(device: Device) -> None:
    program = devmem.compile(lambda x, h: (h + x, h * 2 + x), Spec(3), Spec(3), device=device)
    step, ones = program.stateful({"h": 1}), np.ones(3, np.float32)
    for expected in (1, 2, 4):
        check.exact(step(ones), expected * ones)
    kept = step.state
    with check.raises(ShapeError):
        step(np.ones(4, np.float32))
    check.exact(step(ones), 8 * ones)
    check.exact(step(ones, **kept), 8 * ones)
    with check.raises(InvalidArgument, "No output is named 'state'"):
        program.stateful({"h": "state"})


@case()
def states_share_their_weights_across_threads(device: Device, rng: Generator) -> None:
    weights = sample(rng, (128, 128))
    rows = sample(rng, (4, 20, 1, 1, 128))
    with device.reopen() as own:
        program = devmem.compile(_cached(weights), Spec((1, 1, 128)), Spec((1, 2, 128)), device=own)
        program(rows[0, 0], np.zeros((1, 2, 128), np.float32))

        def generate(tokens: Any) -> Any:
            step = program.stateful({"past": "present"})
            return [step(x) for x in tokens][-1]["total"].numpy()

        with ThreadPoolExecutor(4) as threads:
            totals = [*threads.map(generate, rows)]
        check.dot(
            np.stack(totals), rows.sum(1)[:, 0] @ weights, abs(rows).sum(1)[:, 0] @ abs(weights)
        )
        check.that(own.stats().in_use < 2 * weights.nbytes, "The weights are there twice.")
