"""A list of detections on the device, and the launches that sort it and suppress neighbours."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import devmem_shaders as kl
from devmem.launch.layout import view
from devmem.launch.primitives import empty, launch, target
from devmem.memory.tensor import Tensor
from devmem.ops.general.sorting import sort_records
from devmem.ops.general.suppression import suppress
from devmem_shaders.kernels.suppression import TEAM, TEAM_ITERATIONS
from devmem_shaders.kernels.vision import hits as kernels
from devmem_shaders.kernels.vision.hits import FIELDS, REACH
from devmem_shaders.sizes import ceil_divide

RECORD = np.dtype([(name, "float32" if name == "score" else "int32") for name in FIELDS])
MAX_DISTANCE = kernels.FARTHEST // 2
_MOST_TEAMS = 1 << 20
_SECONDS_FOR_A_TEAM = 50e-6
"""A guess for a small GPU."""


class Detections(NamedTuple):
    """Hits that are still on the device, in a buffer with room for every window."""

    buffer: Tensor
    """int32 (1 + windows, 6). Element [0, 0] counts the records, which start at row 1."""

    def numpy(self) -> NDArray[np.void]:
        """Records with the fields x, y, width, height, model and score. Only those are read."""
        region = self.buffer.region
        count = int(region.subregion(0, 4).read().view(np.int32)[0])
        return region.subregion(0, (1 + count) * RECORD.itemsize).read().view(RECORD)[1:]


def no_hits(room: int) -> Tensor:
    hits = empty((1 + room, len(FIELDS)), "int32")
    _clear(view(hits, [1], [1]))
    return hits


def sort(hits: Tensor) -> None:
    """By model, falling score, y and x."""
    room = hits.shape[0] - 1
    sort_records(kernels.Ranking(kl.general(hits)), 1, room, room)


def thinned(hits: Tensor, distance: float, extents: tuple[int, int, int], spacing: int) -> Tensor:
    """The sorted hits whose centres are not within `distance` of one that was kept.

    `extents` are the number of models and the image's size. Any two hits of one model are known
    to lie at least `spacing` pixels apart on some axis.
    """
    limit = max(math.ceil(4 * distance**2), 1)
    side = max(math.isqrt((limit - 1) // 2) + 1, min(2 * spacing, kernels.FARTHEST))
    models, *size = extents
    cells = empty((models, *(2 * n // side + 1 + 2 * REACH for n in size)), "int32")
    _clear(view(cells, [cells.size], [1]))
    kept = kernels.Map(kl.general(cells), kl.runtime(side), kl.runtime(limit))
    out, budget = empty(hits.shape, hits.dtype), target().loop_budget
    teams = _MOST_TEAMS if budget is None else max(budget // TEAM_ITERATIONS - 1, 1)
    if seconds := hits.device.limits.submission_seconds:  # one workgroup cannot be cut later
        teams = min(teams, math.ceil(seconds / _SECONDS_FOR_A_TEAM))
    job = kernels.Thinning(kl.general(hits), kl.general(out), kept)
    suppress(job, 1, hits.shape[0] - 1, teams * TEAM)
    return out


def _clear(words: Tensor) -> None:
    """One build serves every size, where `assign` would take five."""
    launch(kernels.clear, [ceil_divide(words.size, _share())], kl.general(words), _share())


def _share() -> int:
    """Words for one position."""
    return 512 if target().serial else 16 if target().emulated else 1
