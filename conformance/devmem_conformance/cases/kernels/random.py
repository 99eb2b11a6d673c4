"""Random kernels mix every integer type with loops, branches, barriers and shared words."""

import numpy as np
from numpy.random import Generator

import devmem
import devmem_shaders as kl
from devmem import Device
from devmem_conformance import case, check
from devmem_conformance.cases._common import sample
from devmem_conformance.cases.kernels._generator import RandomKernel
from devmem_conformance.cases.kernels._machines import GROUP, ROW, Arrays, Traced
from devmem_conformance.cases.kernels._pairs import telling_integers

_INVOCATIONS = 25 * GROUP
_STATEMENTS = 12
_MOST_LANES = 8


@devmem.kernel
def _run(rows: kl.Buffer, states: kl.Buffer, program: RandomKernel, grouped: bool) -> None:
    row = kl.index() * GROUP + kl.member() if grouped else kl.index()
    starts = [states.load((k, row, 0), lanes) for k, (_, lanes) in enumerate(program.variables)]
    typed = [Traced.cast(x, dtype) for x, (dtype, _) in zip(starts, program.variables, strict=True)]
    machine = Traced(row, rows, typed)
    program.body(machine)
    for k in range(len(typed)):
        states[k, row, 0] = machine.get(k).cast(kl.i64)


@case(launch=["plain", "grouped"], number=[1, 2])
def a_kernel_matches_numpy(device: Device, rng: Generator, launch: str, number: int) -> None:
    grouped = launch == "grouped"
    program = RandomKernel(rng, _STATEMENTS, grouped=grouped)
    rows = sample(rng, (_INVOCATIONS, ROW), program.element)
    shape = len(program.variables), _INVOCATIONS, _MOST_LANES
    states = rng.choice(telling_integers(rng, "int64", 128), shape)
    operands = device.tensor(rows), device.tensor(states)
    grid, group = (_INVOCATIONS // GROUP, GROUP) if grouped else (_INVOCATIONS, None)
    _run(*operands, program, grouped, grid=grid, group=group)

    pairs = zip(states, program.variables, strict=True)
    machine = Arrays(rows, [state[:, :lanes].astype(dtype) for state, (dtype, lanes) in pairs])
    with np.errstate(all="ignore"):
        program.body(machine)
    for k, (_, lanes) in enumerate(program.variables):
        states[k, :, :lanes] = machine.get(k).astype(np.int64)
    check.exact(operands[0], machine.rows, "the tensor")
    check.exact(operands[1], states, "the variables")
