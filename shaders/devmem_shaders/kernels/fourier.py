"""What Fourier transforms need besides matrix products. Real and imaginary parts lie in planes."""

import math

import devmem_shaders as kl
from devmem_shaders.kernels.elementwise import Sweep


@kl.Kernel
def roots_of_unity(out: kl.Buffer, n: kl.Int, sign: int, squares: bool) -> None:
    """out[p, a, :, b] = i**p * w**(a * b), or w**(b * b), where w = exp(sign * 2 pi i / n).

    The angle is reduced in integers, so that 0 and 1 are exact and no error grows with n.
    """
    turns, a, b = kl.position()
    if squares:
        power = (b.cast(kl.u64) * b.cast(kl.u64) % n.cast(kl.u64)).cast(kl.i32)
    else:
        power = a * b % n
    quarters = kl.round(power.cast(kl.f32) * 4.0 / n.cast(kl.f32)).cast(kl.i32)
    rest = (4 * power.cast(kl.u32) - quarters.cast(kl.u32) * n.cast(kl.u32)).cast(kl.i32)
    angle = rest.cast(kl.f32) / n.cast(kl.f32) * (sign * math.pi / 2)
    cos, sin, quadrant = kl.cos(angle), kl.sin(angle), sign * quarters + turns
    odd, flip = quadrant & 1 == 1, kl.select(quadrant & 2 == 2, -1.0, 1.0)
    out[turns, a, 0, b] = flip * kl.select(odd, -sin, cos)
    out[turns, a, 1, b] = flip * kl.select(odd, cos, sin)


@kl.Kernel
def inverse_weights(out: kl.Buffer, n: kl.Int, onesided: bool) -> None:
    """1 / n, and twice that for a bin which also stands for its mirror image."""
    k = kl.index()
    out[k] = kl.select((k > 0) & (2 * k != n) & onesided, 2.0, 1.0) / n.cast(kl.f32)


@kl.Kernel
def multiply_complex(out: kl.Buffer, a: kl.Buffer, b: kl.Buffer, sweep: Sweep) -> None:
    """The first axis has the parts, and the grid leaves it out. `a` may be real."""
    plane = kl.Buffer(out.memory, out.dtype, out.shape[1:], out.strides[1:])
    for place, count in sweep.vectors(plane):
        x, (cos, sin) = (
            [each.load((part, *place), sweep.lanes, count=count) for part in range(each.shape[0])]
            for each in (a, b)
        )
        real, imaginary = x[0] * cos, x[0] * sin
        if len(x) == 2:
            real, imaginary = kl.fma(x[1], -sin, real), kl.fma(x[1], cos, imaginary)
        out.store((0, *place), real, count=count)
        out.store((1, *place), imaginary, count=count)
