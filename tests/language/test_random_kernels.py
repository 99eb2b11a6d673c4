"""More random kernels than the conformance suite draws, also as lowered for shading languages."""

import copy

import pytest

from devmem.vendor import Glsl
from devmem_conformance.broken import Simulator, simulated_device
from devmem_conformance.catalogue import all_cases

CASES = [case for case in all_cases() if case.area == "kernels/random"]


class LoweredAsForGlsl(Simulator):
    """It runs on the CPU what GLSL gets: no vectors, no narrow storage and no 64-bit integers."""

    def build(self, modules):
        lowered = [copy.copy(module) for module in modules]
        for module in lowered:
            module.function = Glsl().lower(module.function)
        return super().build(lowered)


@pytest.mark.parametrize("driver", [Simulator, LoweredAsForGlsl])
@pytest.mark.parametrize("seed", range(1, 7))
def test_random_kernels_match_numpy(driver, seed):
    assert CASES
    with simulated_device(driver) as device:
        for case in CASES:
            case.run(device, seed)
