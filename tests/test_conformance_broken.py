"""The suite passes a correct but unforgiving backend, and catches each broken one."""

import pytest

from devmem_conformance import MissingCapability
from devmem_conformance.broken import FAULTS, simulated_device
from devmem_conformance.catalogue import all_cases
from devmem_conformance.check import Mismatch

CASES = {case.id: case for case in all_cases()}
CATCHERS = {fault.caught_by for fault in FAULTS}


@pytest.fixture(scope="module")
def simulator():
    with simulated_device() as device:
        yield device


def test_there_are_enough_faults():
    assert len(FAULTS) >= 15


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_fault_is_caught_by_its_case(fault):
    with simulated_device(fault) as device, pytest.raises(Mismatch):
        CASES[fault.caught_by].run(device)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_correct_simulator_passes(simulator, case):
    """It defers and reorders work, so this also tests devmem's own barriers and waits."""
    try:
        case.run(simulator)
    except MissingCapability as capability:
        assert case.id not in CATCHERS
        pytest.skip(f"unsupported: {capability}")
