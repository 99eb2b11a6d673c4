"""GLSL to SPIR-V, with the system's glslang."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from devmem.vendor import BackendUnavailable, BuildFailed, cached_builds

_GLSLANG = "glslangValidator"
_OPTIONS = ("--target-env", "vulkan1.1", "--stdin", "-S", "comp")


def missing_glslang() -> str:
    """Empty if it is installed."""
    if shutil.which(_GLSLANG):
        return ""
    return (
        f"The shader compiler {_GLSLANG} is not on the PATH. It comes with Debian's "
        "glslang-tools, conda-forge's glslang and the Vulkan SDK."
    )


def find_glslang() -> str:
    if (path := shutil.which(_GLSLANG)) is None:
        raise BackendUnavailable(missing_glslang())
    return path


def to_spirv(sources: Sequence[str]) -> list[bytes]:
    glslang = find_glslang()
    status = os.stat(glslang)  # asking for its version would cost a process
    toolchain = f"{glslang} {status.st_size} {status.st_mtime_ns} {_OPTIONS}"
    return cached_builds(toolchain, sources, _compile_all)


def _compile_all(sources: list[str]) -> list[bytes]:
    """glslang links all the files of one command into one shader, so each needs a process."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(_compile, sources))


def _compile(source: str) -> bytes:
    with TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.spv")
        command = [find_glslang(), *_OPTIONS, "-o", str(binary)]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        if result.returncode:
            raise BuildFailed(f"glslang rejected a kernel:\n{result.stdout}{result.stderr}")
        return binary.read_bytes()
