"""The schedules that a GPU gets for large inputs. A device of one unit gets them for small ones."""

from numpy.random import Generator

from devmem import Device, ops
from devmem_conformance import case, check
from devmem_conformance.cases._common import sample
from devmem_conformance.cases._products import correlation, matrix_product


@case(group_memory={"two stages": 48 << 10, "one stage": 20 << 10})
def products_in_large_tiles(device: Device, rng: Generator, group_memory: int) -> None:
    room = min(group_memory, device.target.group_memory)
    with device.reopen(units=1, emulated=False, group_memory=room) as narrow:
        a, b = sample(rng, (141, 52)), sample(rng, (52, 135))
        check.dot(narrow.tensor(a) @ narrow.tensor(b), *matrix_product(a, b))
        x, w, bias = sample(rng, (2, 6, 9, 11)), sample(rng, (41, 6, 3, 3)), sample(rng, 41)
        result = ops.conv2d(narrow.tensor(x), w, bias, pads=1)
        check.dot(result, *correlation(x, w, bias, pads=(1, 1, 1, 1)))
