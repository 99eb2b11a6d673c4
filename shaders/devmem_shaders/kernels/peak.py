"""As much arithmetic as a device can do, to measure other kernels against."""

import devmem_shaders as kl

ROUNDS = 2048


def chains(target: kl.Target) -> int:
    """Enough independent sums to hide their latency, and few enough to stay in registers."""
    return min(12, target.registers - 4)


@kl.Kernel
def multiply_add(out: kl.Buffer, x: kl.Buffer) -> None:
    lanes = kl.target().lanes()
    factor = x.load(0, lanes)
    sums = [kl.variable(factor + float(k)) for k in range(chains(kl.target()))]
    for _ in kl.loop(ROUNDS):
        for total in sums:
            total.set(kl.fma(factor, factor, total))
    out.store(kl.index() * lanes, sum(sums[1:], sums[0].get()))
