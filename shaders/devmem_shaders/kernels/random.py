"""Random numbers from a counter: element k of a result depends on the seed and on k alone."""

import math
from collections.abc import Callable

import devmem_shaders as kl
from devmem_shaders.kernels.elementwise import Sweep
from devmem_shaders.kernels.formula import Output

Distribution = Callable[[kl.Value, kl.Value], kl.Value]
"""Makes one number of two random words."""
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_SEARCH_STEPS = 31


def threefry(seed: kl.Value, counter: kl.Value) -> tuple[kl.Value, kl.Value]:
    """Threefry-2x32 with 20 rounds (Salmon and others, 2011), of the block (counter, 0)."""
    wide = seed.cast(kl.u64)
    keys = [wide.cast(kl.u32), (wide >> 32).cast(kl.u32)]
    keys.append(keys[0] ^ keys[1] ^ _PARITY)
    a = counter.cast(kl.u32) + keys[0]
    b = kl.convert(keys[1], a.type)
    for number in range(1, 6):
        for bits in _ROTATIONS[(number - 1) % 2]:
            a += b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + keys[number % 3], b + keys[(number + 1) % 3] + number
    return a, b


def bits(a: kl.Value, _: kl.Value) -> kl.Value:
    return a


def uniform(a: kl.Value, _: kl.Value) -> kl.Value:
    """A multiple of 2**-24 below 1."""
    return (a >> 8).cast(kl.i32).cast(kl.f32) * 2.0**-24


def normal(a: kl.Value, b: kl.Value) -> kl.Value:
    """Box and Muller's transform. The radius takes 31 bits, which reach 6.6 deviations."""
    tail = ((a >> 1).cast(kl.i32).cast(kl.f32) + 0.5) * 2.0**-31
    return kl.sqrt(abs(2.0 * kl.log(tail))) * kl.cos(uniform(b, b) * (2 * math.pi))


@kl.Kernel
def draw(out: Output, seed: kl.Buffer, distribution: Distribution, sweep: Sweep) -> None:
    for place, count in sweep.vectors(out.buffer):
        words = threefry(seed[()], place[0] + kl.lane_numbers(sweep.lanes))
        out.store(place, distribution(*words), count)


@kl.Kernel
def draw_classes(out: kl.Buffer, totals: kl.Buffer, seed: kl.Buffer) -> None:
    """`totals` has the running sums of each row's weights, as u64."""
    row, sample = kl.position()
    last = totals.shape[1] - 1
    # A share of the total, and no remainder, so that an exponential's last bit hardly matters.
    share, total = (
        threefry(seed[()], row * out.shape[1] + sample)[0].cast(kl.u64),
        totals[row, last],
    )
    drawn = share * (total >> 32) + (share * (total & 0xFFFFFFFF) >> 32)
    first, end = kl.variable(0), kl.variable(last)
    for _ in kl.loop(_SEARCH_STEPS):
        kl.break_if(first >= end)
        middle = kl.clamp(first + (end - first) // 2, 0, last)
        beyond = totals[row, middle] <= drawn
        first.set(kl.select(beyond, middle + 1, first))
        end.set(kl.select(beyond, end, middle))
    out[row, sample] = first.cast(out.dtype)
