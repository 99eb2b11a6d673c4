"""Gaussian elimination with partial pivoting, one column in each launch."""

import devmem_shaders as kl


@kl.Kernel
def eliminate(rest: kl.Buffer | None, pivots: kl.Buffer, x: kl.Buffer, lanes: int) -> None:
    """For each matrix of x, its first pivot, and what is left without that row and column.

    The pivot has the sign that its exchange of rows gives the determinant.
    """
    matrix, row = kl.position()
    size = x.shape[1]
    best, largest = kl.variable(0), kl.variable(-1.0)
    for candidate in kl.loop(size):
        magnitude = abs(x[matrix, candidate, 0])
        with kl.when((magnitude > largest) | kl.isnan(magnitude)):
            best.set(candidate)
            largest.set(magnitude)
    chosen = kl.clamp(best, 0, size - 1)
    pivot = x[matrix, chosen, 0]
    with kl.when(row == 0):
        pivots[matrix] = kl.select(chosen == 0, pivot, -pivot)
    if rest is None:
        return
    with kl.when(row > 0):
        source = kl.select(row == chosen, 0, row)
        factor = kl.select(pivot == 0.0, 0.0, x[matrix, source, 0] / pivot)
        for column in kl.loop(1, size, lanes):
            own, above = (
                x.load((matrix, k, column), lanes, count=size - column) for k in (source, chosen)
            )
            place = matrix, kl.maximum(row - 1, 0), column - 1
            rest.store(place, kl.fma(above, -factor, own), count=size - column)
