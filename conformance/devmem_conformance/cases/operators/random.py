"""Seeded random numbers, which are the same on every device."""

import numpy as np

import devmem
from devmem import Device, ops
from devmem_conformance import case, check
from devmem_conformance.cases import _random as reference

_SEED = 0x13198A2E_03707344


@case(quick=True)
def bits_are_those_of_threefry(device: Device) -> None:
    check.equal(ops.random_bits(1, device=device).numpy()[0], 0x6B200159, "Threefry of zeros")
    expected, _ = reference.words((7, 191), _SEED)
    check.exact(ops.random_bits((7, 191), _SEED, device=device), expected)


@case()
def floats_follow_the_seed_of_each_call(device: Device) -> None:
    def draw(seed: devmem.Tensor) -> tuple[devmem.Tensor, ...]:
        halves = ops.random_uniform(9000, seed, low=1, high=2, dtype="float16")
        return (
            ops.random_uniform(9000, seed),
            halves,
            ops.random_normal(9000, seed, mean=3, scale=2),
        )

    program = devmem.compile(draw, np.array(0), device=device)
    for seed in (1, 2):
        uniform, halves, normal = (x.numpy() for x in program(np.array(seed)))
        check.exact(uniform, reference.uniform((9000,), seed).astype(np.float32))
        check.equal((halves.min(), halves.max()), (1, 2 - 2**-10), "the range of the halves")
        check.close(normal, 3 + 2 * reference.normal((9000,), seed))
        check.within([normal.mean(), normal.std()], [3, 2], 0.1, "the mean and the deviation")


@case()
def draws_have_their_probabilities(device: Device) -> None:
    p = np.tile(np.array([0, 0.3, 1], "f4"), (2000, 1))
    check.exact(ops.bernoulli(device.tensor(p), 5), reference.uniform(p.shape, 5) < p)
    logits = np.array([[-np.inf, 100, 101, -np.inf, 99], [0, 0, 0, 0, -np.inf]], "f4")
    drawn = ops.multinomial(device.tensor(logits), 500, 5, dtype="int64")
    check.exact(drawn, reference.classes(logits, 500, 5))
