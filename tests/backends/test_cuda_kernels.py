"""NVRTC accepts every kernel that the conformance suite would launch on an H100. None runs."""

import uuid
from contextlib import suppress

import h100
import numpy as np
import pytest
from cupy.cuda import nvrtc

from devmem.errors import MemoryFault
from devmem.memory.device import Device
from devmem.vendor import Backend, BuildFailed, Cuda
from devmem_conformance import MissingCapability, check
from devmem_conformance.catalogue import all_cases
from devmem_cpu.driver import CpuDriver
from devmem_cuda.compiler import Compiler

CASES = [case for case in all_cases() if not case.id.startswith("memory/")]


class Collector(Backend):
    def __init__(self):
        self.sources = {}

    def adapters(self):
        return [h100.adapter()]

    def open(self, adapter):
        return CollectingDriver(self.sources)


class CollectingDriver(CpuDriver):
    takes_tables = False

    def __init__(self, sources):
        self._sources = sources

    def host_view(self, block):
        return None

    def read(self, queue, block, offset, out):
        out[:] = 0  # so that counts and fault flags which no kernel wrote are harmless

    def read_array(self, queue, block, offset, shape, dtype):
        return np.zeros(shape, dtype)

    def binaries(self, modules):
        return None

    def build(self, modules):
        self._sources.update(dict.fromkeys(map(Cuda().render, modules)))
        return list(modules)

    def record(self, dispatches):
        return dispatches

    def replay(self, queue, recording):
        pass

    def launch(self, queue, dispatches):
        pass

    def close(self):
        pass


@pytest.fixture(scope="module")
def sources():
    """No kernel runs, so results are wrong. Cases go on to their ends without comparing them."""
    collector = Collector()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(check, "that", lambda *_: None)
        patch.setattr(check, "_report", lambda *_: None)
        patch.setattr(check, "exact", lambda *_: None)  # sizes that come from data are wrong too
        patch.setattr(check, "within", lambda *_: None)
        patch.setattr(check, "raises", lambda kind, *_: suppress(kind))
        with Device("collector", 0, collector, h100.adapter()) as device:
            for case in CASES:
                # Guards judge by what kernels wrote, so their cases cannot go on.
                with suppress(MissingCapability, MemoryFault):
                    case.run(device)
    return list(collector.sources)


@pytest.mark.filterwarnings("ignore:collector.* closes with memory")
@pytest.mark.thorough
def test_kernels_compile(sources, record_property):
    for architecture in (75, 90):
        cubins = Compiler(architecture).build(sources)
        assert len(cubins) == len(sources) > 0
        assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)
    record_property("outcome", "compiled")


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    assert b".entry k" in Compiler(990).build(['extern "C" __global__ void k() {}'])[0]


def test_a_rejected_kernel_comes_with_the_log():
    with pytest.raises(BuildFailed, match='"oops" is undefined'):
        Compiler(90).build(["__global__ void k() { oops(); }"])


@pytest.mark.parametrize(("version", "knows_minimal"), [((12, 3), False), ((12, 4), True)])
def test_an_older_nvrtc_gets_only_options_that_it_knows(monkeypatch, version, knows_minimal):
    options, compile_program = [], nvrtc.compileProgram
    monkeypatch.setattr(nvrtc, "getVersion", lambda: version)
    monkeypatch.setattr(
        nvrtc, "compileProgram", lambda p, given: options.extend(given) or compile_program(p, given)
    )
    assert Compiler(87).build([f"__global__ void k() {{}} // {uuid.uuid4()}"])
    assert ("--minimal" in options) == knows_minimal
