"""What the CPU backend does without LLVM in its process. As a script, this writes prebuilt.json."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import llvmlite.binding as llvm
import psutil
import pytest

from devmem.errors import BuildFailed
from devmem_cpu import detection, images, prebuilt, workers
from devmem_cpu.compiler import Compiler
from devmem_cpu.processors import FEATURES, PROCESSORS
from devmem_cpu.team import team_source

HOST = detection.host_processor()
x86 = pytest.mark.skipif(HOST.architecture != "x86_64", reason="needs an x86 processor")
SOURCES = [f"define i32 @f{k}() #0 {{ ret i32 {k} }} ; {'x' * 60_000}" for k in range(5)]


def support_sources():
    for system in ("linux", "win32"):
        for processor in map(PROCESSORS.get, ["x86-64", "cortex-a53", "cortex-a76"]):
            with mock.patch.object(images, "sys", SimpleNamespace(platform=system)):
                sources = [team_source(processor)]
                if processor.architecture == "x86_64":
                    sources.append(detection.x86_source(images.system_convention(processor)))
            yield from ((source, processor) for source in sources)


def built_support():
    built = {prebuilt.key_of(*x): prebuilt.build_support(*x) for x in support_sources()}
    entries = {key: {"functions": x.functions, "code": x.code.hex()} for key, x in built.items()}
    return {"toolchain": images.toolchain(), **entries}


@x86
def test_the_shipped_code_is_built_from_its_sources():
    shipped, built = json.loads(Path(prebuilt.PATH).read_bytes()), built_support()
    assert shipped.keys() == built.keys(), f"Run `python {__file__}`."
    assert shipped == built or shipped["toolchain"] != built["toolchain"]


@x86
def test_the_host_has_the_features_that_llvm_finds():
    found = {name for name, present in llvm.get_host_cpu_features().items() if present}
    assert HOST.features == FEATURES & found


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("x86-64", ""),
        ("nehalem", ""),
        ("westmere", "pclmul"),
        ("goldmont", "pclmul sha clflushopt"),
        ("haswell", "pclmul"),
        ("skylake", "pclmul adx clflushopt"),
        ("znver1", "pclmul adx clflushopt sha"),
        ("znver3", "pclmul adx clflushopt sha clwb rdpid vaes"),
        ("alderlake", "pclmul adx clflushopt sha clwb rdpid vaes"),
        ("znver5", "pclmul adx clflushopt sha clwb rdpid vaes"),
    ],
)
def test_an_x86_processor_is_named_by_its_features(name, marks):
    assert detection.x86_name({*PROCESSORS[name].features, *marks.split()}) == name


@pytest.mark.parametrize(
    ("cores", "name"),
    [
        ([("0x41", "0xd0b")], "cortex-a76"),
        ([("0x41", "0xd03"), ("0x41", "0xd08")], "cortex-a72"),
        ([("0x51", "0xd0b")], "generic"),
    ],
)
def test_an_arm_processor_is_named_by_its_largest_core(monkeypatch, cores, name):
    text = "".join(
        f"processor\t: 0\nCPU implementer\t: {maker}\nCPU architecture: 8\nCPU variant\t: 0x4\n"
        f"CPU part\t: {part}\nCPU revision\t: 1\n\n"
        for maker, part in cores
    )
    monkeypatch.setattr(detection, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(detection, "open", mock.mock_open(read_data=text), raising=False)
    assert detection._arm_name() == name


def test_workers_build_what_this_process_would_and_then_end():
    before = psutil.Process().children()
    compiled = workers.compiled_apart(SOURCES, HOST, True, 2)
    assert compiled == [*map(Compiler(HOST).sections, SOURCES)]
    assert psutil.Process().children() == before


def test_a_source_that_a_worker_rejects_gives_llvms_message():
    with pytest.raises(BuildFailed, match="oops"):
        images.build_images([*SOURCES, "define void @f() { oops }"], HOST, cores=2)


def test_workers_that_end_early_leave_their_sources(monkeypatch):
    monkeypatch.setattr(workers, "_SCRIPT", "missing.py")
    sources = [os.urandom(100_000).hex() for _ in range(4)]  # more than a pipe holds
    assert workers.compiled_apart(sources, HOST, True, 2) == sources


def test_a_python_that_cannot_be_started_leaves_the_work_to_this_one(monkeypatch, tmp_path):
    monkeypatch.setenv("DEVMEM_CACHE", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    built = images.build_images(SOURCES, HOST, cores=2)
    assert [[*image.functions] for image in built] == [[f"f{k}"] for k in range(5)]


if __name__ == "__main__":
    Path(prebuilt.PATH).write_text(json.dumps(built_support(), indent=1) + "\n", encoding="utf-8")
