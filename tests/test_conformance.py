"""Every conformance case, in this process, on each backend."""

import pytest

from devmem_conformance import MissingCapability
from devmem_conformance.catalogue import all_cases

CASES = [
    pytest.param(case, id=case.id, marks=() if case.quick else pytest.mark.thorough_off_cpu)
    for case in all_cases()
]


@pytest.mark.parametrize("case", CASES)
def test_case(device, case):
    try:
        case.run(device)
    except MissingCapability as capability:
        pytest.skip(f"unsupported: {capability}")
