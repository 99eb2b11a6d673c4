"""Backends that each break one promise, to test the suite itself."""

from devmem_conformance.broken import compilers, drivers
from devmem_conformance.broken.simulator import SimulatedBackend, Simulator, simulated_device

FAULTS: list[type[Simulator]] = [
    fault
    for module in (drivers, compilers)
    for fault in vars(module).values()
    if isinstance(fault, type) and issubclass(fault, Simulator) and fault.caught_by
]

__all__ = ["FAULTS", "SimulatedBackend", "Simulator", "simulated_device"]
