"""Memory that is appended to, such as a cache of keys: it has room to spare, so it rarely moves."""

from devmem.memory.lease import Lease
from devmem.memory.region import Region

_LEAST_SPARE = 4096


def with_room(filled: Region, nbytes: int, name: str) -> Lease:
    """Memory of at least so many bytes that starts with the region's. Nobody else may use those."""
    lease, offset = filled.locate()
    if offset == lease.span.offset and lease.span.requested >= nbytes:
        return lease
    device = filled.device
    roomy = min(nbytes + max(nbytes // 2, _LEAST_SPARE), device.allocator.largest)
    larger = device.allocator.lease(max(roomy, nbytes), name)
    Region(device, larger, 0, nbytes).copy_from(filled)
    return larger
