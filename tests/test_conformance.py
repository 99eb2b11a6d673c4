"""Every conformance case, in this process, on each backend."""

import pytest

from devmem_conformance import MissingCapability
from devmem_conformance.catalogue import all_cases


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.id)
def test_case(device, case):
    try:
        case.run(device)
    except MissingCapability as capability:
        pytest.skip(f"unsupported: {capability}")
