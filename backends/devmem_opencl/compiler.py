"""Builds kernels for one device, through the cache on disk."""

from collections.abc import Sequence

import pyopencl as cl

from devmem.vendor import BuildFailed, Module, OpenCl, OpenClClang, Target, cached_builds
from devmem_opencl.devices import is_pocl_on_cpu


class Compiler:
    def __init__(self, context: cl.Context, device: cl.Device, target: Target) -> None:
        self._context = context
        self._device = device
        self._dialect = OpenClClang() if target.serial and is_pocl_on_cpu(device) else OpenCl()
        self._options = ["-cl-std=CL1.2", "-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        versions = device.platform.version, device.name, device.version, device.driver_version
        self._toolchain = " ".join([*versions, *self._options])

    def build(self, modules: Sequence[Module]) -> list[cl.Program]:
        sources = [self._dialect.render(module) for module in modules]
        binaries = cached_builds(self._toolchain, sources, lambda new: [*map(self._compile, new)])
        return [self._built(cl.Program(self._context, [self._device], [b])) for b in binaries]

    def _compile(self, source: str) -> bytes:
        return bytes(self._built(cl.Program(self._context, source)).binaries[0])

    def _built(self, program: cl.Program) -> cl.Program:
        try:
            return program.build(self._options, cache_dir=False)
        except cl.RuntimeError as error:
            raise BuildFailed(f"OpenCL rejected a kernel: {error}") from error
