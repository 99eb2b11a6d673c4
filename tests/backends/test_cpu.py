"""The CPU backend's loader, and the processors that it builds for."""

import ctypes
import gc
import os
import re
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import psutil
import pytest
from probes import NUMBERS, plus_two, run_script

import devmem
import devmem_shaders as kl
from devmem import errors, ops
from devmem.memory.device import Device
from devmem_cpu import detection, loader
from devmem_cpu.compiler import Compiler
from devmem_cpu.images import Image, build_images, kernel_source, system_convention
from devmem_cpu.processors import PROCESSORS
from devmem_cpu.team import team_source

HOST = detection.host_processor()
FOREIGN = PROCESSORS["cortex-a76" if HOST.architecture == "x86_64" else "haswell"]
linux = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux about the process")


def built_for(cpu, name):
    """The device that `DEVMEM_CPU` would give."""
    adapter = replace(cpu.adapter, handle=PROCESSORS[name], target=PROCESSORS[name].target())
    return Device("cpu", 0, cpu.plugin, adapter)


def permissions(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, flags = line.split()[:2]
        start, stop = (int(end, 16) for end in span.split("-"))
        if start <= address < stop:
            return flags[:3]
    return "---"


def kernel_addresses(device):
    return [build.loaded.handle.address for build in device.builds.values()]


def test_a_process_whose_kernels_are_cached_never_imports_llvm(tmp_path):
    script = """
        import numpy as np, onnx.parser, devmem
        from devmem import ops
        x = np.ones((1, 8, 40, 40), np.float32)
        assert ops.sum(devmem.device("cpu").tensor(x)).numpy() == x.size
        photo = np.full((300, 400), 7, np.uint8)
        blur = lambda x: ops.sobel(ops.gaussian5x5(x))
        program = devmem.compile(blur, photo, device="cpu", memory_limit=1 << 16)
        assert not program(photo)[0].numpy().any()
        model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 17]>
            f (float[1, 8, 40, 40] x) => (float[] y) { a = Conv(x, x) y = Add(a, x) }''')
        assert (devmem.onnx.load(model, device="cpu")(x).numpy() == x.size + 1).all()
        print(sorted({"llvmlite", "numba"} & sys.modules.keys()))
    """
    assert run_script(script, DEVMEM_CACHE=str(tmp_path)) == "['llvmlite']\n"  # for small builds
    assert run_script(script, DEVMEM_CACHE=str(tmp_path)) == "[]\n"


@linux
def test_code_is_not_writable_and_goes_when_its_device_closes(cpu):
    with cpu.reopen() as device:
        plus_two(device.tensor(NUMBERS))
        (address,) = kernel_addresses(device)
        assert permissions(address) == "r-x"
    gc.collect()
    assert "x" not in permissions(address)


@linux
def test_code_goes_with_its_last_handle_or_recording(cpu):
    with cpu.reopen() as device:
        plus_two(device.tensor(NUMBERS))
        (build,) = device.builds.values()
        driver = device.connection.driver
        (kernel,) = driver.build([build.module])
        address, recording = kernel.address, driver.record([(kernel, (), b"", 1, False)])
        del kernel
        assert permissions(address) == "r-x"
        del recording
        assert "x" not in permissions(address)


def test_building_keeps_no_memory():
    compiler, process = Compiler(HOST), psutil.Process()

    def resident_after(builds):
        for _ in range(builds):
            compiler.object("define void @f() { ret void }")
        gc.collect()
        return process.memory_info().rss

    before = resident_after(20)
    assert resident_after(400) - before < 400 * 15_000  # a pass manager takes 59 KB


@linux
def test_a_system_that_forbids_new_code_is_listed_as_unavailable():
    script = """
        import ctypes, devmem
        PR_SET_MDWE = 65
        print(ctypes.CDLL(None).prctl(PR_SET_MDWE, 1, 0, 0, 0) or devmem.unavailable()["cpu"])
    """
    if (printed := run_script(script)) == "-1\n":
        pytest.skip("needs Linux 6.3")
    assert "MemoryDenyWriteExecute" in printed


@devmem.kernel
def reverse_through_an_array(out: kl.Buffer, x: kl.Buffer, size: int):
    held, start = kl.private_array(kl.i32, size), (kl.index() * 8 + kl.member()) * size
    for k in kl.loop(size):
        held[k] = x[start + k]
    kl.barrier()
    for k in kl.loop(size):
        out[start + k] = held[size - 1 - k]


@pytest.mark.parametrize("size", [2000, 2100, 60_000])
def test_the_largest_arrays_work_on_a_small_stack(cpu, size):
    x = np.arange(6 * 8 * size, dtype=np.int32).reshape(-1, size)
    usual = threading.stack_size(512 << 10)
    try:
        with cpu.reopen(units=3) as device, ThreadPoolExecutor(1) as thread:
            out = device.empty(x.shape, "int32")
            arguments = out, device.tensor(x), size
            thread.submit(reverse_through_an_array, *arguments, grid=6, group=8).result()
            np.testing.assert_array_equal(out.numpy(), x[:, ::-1])
    finally:
        threading.stack_size(usual)


CONSTANTS = """
@padding = hidden constant [{padding} x i8] zeroinitializer
@table = hidden constant [4 x i32] [i32 11, i32 22, i32 33, i32 44]
define hidden i32 @look_up(i64 %k) noinline #0 {{
  %at = getelementptr i32, ptr @table, i64 %k
  %value = load i32, ptr %at
  ret i32 %value
}}
define {convention} i32 @twice(i64 %k) #0 {{
  %value = call i32 @look_up(i64 %k)
  %result = add i32 %value, %value
  ret i32 %result
}}"""


@pytest.mark.parametrize("padding", [5000, 3 << 20])
def test_an_image_finds_its_constants_wherever_it_is_mapped(padding):
    source = CONSTANTS.format(padding=padding, convention=system_convention(HOST))
    for code in [loader.Code(image) for image in build_images([source] * 2, HOST)]:
        twice = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64)(code.functions["twice"])
        assert [twice(k) for k in range(4)] == [22, 44, 66, 88]


@pytest.mark.parametrize(("padding", "by_pages"), [(5000, False), (3 << 20, True)])
def test_arm_code_addresses_its_constants(padding, by_pages):
    """Decodes ADR or ADRP, and the ADD that follows, as Arm's manual encodes them."""
    source = CONSTANTS.format(padding=padding, convention="ccc")
    ((code, functions),) = build_images([source], PROCESSORS["cortex-a53"])
    first, second = struct.unpack_from("<II", code, place := functions["look_up"])
    assert (first >> 24 & 0x1F, first >> 31, second >> 22) == (0x10, by_pages, 0x244)
    distance = (first >> 5 & 0x7FFFF) << 2 | first >> 29 & 3
    base = (place >> 12) + distance << 12 if by_pages else place + distance
    assert struct.unpack_from("<4i", code, base + (second >> 10 & 0xFFF)) == (11, 22, 33, 44)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("declare void @abort()\ndefine void @f() { call void @abort() ret void }", "'abort'"),
        ("@n = hidden global i32 0\ndefine void @f() { store i32 1, ptr @n ret void }", "'n'"),
        ("define void @f() { oops }", "oops"),
    ],
)
def test_what_an_image_cannot_hold_is_refused(source, message):
    with pytest.raises(errors.BuildFailed, match=message):
        build_images([source], HOST)


@pytest.mark.parametrize(
    ("name", "vector_bytes", "registers", "byte_dot"),
    [
        ("westmere", 16, 16, "pmaddwd"),
        ("haswell", 32, 16, "pmaddwd"),
        ("alderlake", 32, 16, "vnni"),
        ("skylake-avx512", 64, 32, "pmaddwd"),
        ("cascadelake", 64, 32, "vnni"),
        ("cortex-a72", 16, 32, "smull"),
        ("Apple-M1", 16, 32, "sdot"),
    ],
)
def test_devmem_cpu_gives_the_target(cpu, monkeypatch, name, vector_bytes, registers, byte_dot):
    monkeypatch.setenv("DEVMEM_CPU", name)
    target = cpu.plugin.adapters()[0].target
    assert (target.vector_bytes, target.registers) == (vector_bytes, registers)
    assert target.byte_dot == byte_dot


def test_an_unknown_processor_is_refused_with_the_choices(cpu, monkeypatch):
    monkeypatch.setenv("DEVMEM_CPU", "pentium")
    with pytest.raises(errors.BackendUnavailable, match=r"'pentium'.*haswell.*cortex-a76"):
        cpu.plugin.adapters()


def test_llvm_knows_every_name_and_feature(capfd):
    for processor in PROCESSORS.values():
        Compiler(processor, optimise=False).object(team_source(processor))
    assert capfd.readouterr().err == ""  # where LLVM says what it ignores


def test_the_host_has_the_features_that_numpy_finds():
    names = {"F16C": "f16c", "FMA3": "fma", "AVX2": "avx2", "AVX512BW": "avx512bw"}
    names |= {"SSE41": "sse4.1", "ASIMDDP": "dotprod", "ASIMDHP": "fullfp16"}
    found = np._core._multiarray_umath.__cpu_features__
    assert HOST.features & {*names.values()} == {names[name] for name in names if found[name]}


@pytest.mark.parametrize("system", ["linux", "darwin", "win32"])
def test_each_system_is_asked_for_arms_features(monkeypatch, system):
    """It answers as for a processor with ASIMDDP and I8MM, but no atomics or f16."""

    def sysctlbyname(name, value, *_):
        value[0] = 1
        return 0 if name in (b"hw.optional.arm.FEAT_DotProd", b"hw.optional.arm.FEAT_I8MM") else -1

    library = SimpleNamespace(
        getauxval=lambda entry: {16: 0x10_00FF, 26: 0x2000}[entry.value],
        IsProcessorFeaturePresent=lambda number: number in (43, 66),
        sysctlbyname=sysctlbyname,
    )
    monkeypatch.setattr(detection, "sys", SimpleNamespace(platform=system))
    for kind in ("CDLL", "WinDLL"):
        monkeypatch.setattr(ctypes, kind, lambda _: library, raising=False)
    assert detection.arm_features() == {"dotprod", "i8mm"}


@linux
def test_another_architecture_is_listed_as_unavailable():
    script = """
        import platform, devmem
        platform.machine = lambda: "riscv64"
        try:
            devmem.device("cpu")
        except devmem.errors.BackendUnavailable as error:
            print(error)
    """
    assert re.search("Python on riscv64. Use .* opencl", run_script(script))


def test_code_that_the_host_cannot_run_is_built_and_refused(cpu, monkeypatch):
    monkeypatch.setenv("DEVMEM_CPU", FOREIGN.name)
    with Device("cpu", 0, cpu.plugin, cpu.plugin.adapters()[0]) as device:
        assert device.name == f"{FOREIGN.name} (builds only)"
        x = device.tensor(NUMBERS)
        for run in (plus_two, plus_two, devmem.compile(plus_two, x)):
            with pytest.raises(errors.Unsupported, match=f"lacks {FOREIGN.architecture}. Unset"):
                run(x)
        assert kernel_addresses(device)
        assert np.array_equal(x.numpy(), NUMBERS)


def test_a_missing_instruction_set_is_named(cpu, monkeypatch):
    monkeypatch.setattr("devmem_cpu.driver.host_processor", lambda: replace(HOST, features=set()))
    name = "ivybridge" if HOST.architecture == "x86_64" else "cortex-a76"
    with built_for(cpu, name) as device, pytest.raises(errors.Unsupported, match=r"f16c|dotprod"):
        plus_two(device.tensor(NUMBERS))


def test_a_dot_product_that_the_processor_lacks_is_refused(cpu):
    a, b = np.ones((7, 40), np.uint8), np.ones((40, 33), np.int8)
    device = built_for(cpu, "westmere").reopen(byte_dot="vnni")
    with device, pytest.raises(errors.Unsupported, match="westmere has no vnni"):
        ops.quantized_matmul(device.tensor(a), b, 5)


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        pytest.param("haswell", ["kernels", "operators"], marks=pytest.mark.thorough),
        pytest.param("westmere", ["kernels", "operators"], marks=pytest.mark.thorough),
        ("x86-64", ["kernels/floats", "kernels/access", "operators/functions"]),
        ("sandybridge", ["--quick", "kernels", "operators"]),
    ],
)
def test_the_schedules_of_other_x86_processors_conform(name, cases):
    if lacking := HOST.lacks(PROCESSORS[name]):
        pytest.skip(f"the host lacks {lacking}")
    command = [sys.executable, "-m", "devmem.conformance", "--backend=cpu", *cases]
    done = subprocess.run(command, env=os.environ | {"DEVMEM_CPU": name}, capture_output=True)
    assert done.returncode == 0, done.stdout.decode(errors="replace")
    assert f"cpu:0: {name} ".encode() in done.stdout


def sample_sources(cpu, name):
    """Kernels that need many registers, halves, dot products or a large frame, and the team."""
    with built_for(cpu, name) as device:
        photo, x = device.empty((64, 80), "uint8"), device.empty((1, 32, 20, 20), "float16")
        words = device.empty(8 * 2000, "int32")
        for work in (
            lambda: ops.conv2d(x, device.empty((32, 32, 3, 3), "float16")),
            lambda: ops.quantized_matmul(photo, device.empty((80, 48), "int8"), 5),
            lambda: ops.canny(photo, 50, 150),
            lambda: reverse_through_an_array(
                device.empty(words.shape, "int32"), words, 2000, grid=1, group=8
            ),
        ):
            with suppress(errors.Unsupported):  # they are traced and built before that
                work()
        modules = [build.module for build in device.builds.values()]
    return [kernel_source(x, PROCESSORS[name]) for x in modules] + [team_source(PROCESSORS[name])]


def test_arm_code_keeps_apples_rules(cpu):
    """From "Writing ARM64 code for Apple platforms": x18 is the system's, x29 always addresses a
    frame record, and the stack pointer is a multiple of 16."""
    processor, sources = PROCESSORS["apple-m1"], sample_sources(cpu, "apple-m1")
    text = "".join(map(Compiler(processor).assembly, sources))
    assert all(re.search(rf"\b{word}\b", text) for word in ("sdot", "fmla", "fcvtl?", "x17", "x19"))
    assert not re.search(r"\b[xw]18\b|\bw29\b", text)
    for line in re.findall(r"^\t\w+\t(?:x\d+, )?x29,.*", text, re.MULTILINE):
        assert re.match(r"\t(stp\tx29, x30|ldp\tx29, x30|(mov|add)\tx29, sp|sub\tx\d+, x29)", line)
    assert all(int(step) % 16 == 0 for step in re.findall(r"sub\tsp, sp, #(\d+)$", text, re.M))
    assert len(build_images(sources, processor)) == len(sources) > 5

    apple = llvm.Target.from_triple("arm64-apple-macos11").create_target_machine("apple-m1")
    for source in sources:
        assert apple.emit_object(llvm.parse_assembly(source)).startswith(b"\xcf\xfa\xed\xfe")


@pytest.mark.skipif(sys.platform == "win32", reason="stands in for another POSIX system")
def test_macos_is_told_of_new_instructions_once_they_are_executable(monkeypatch):
    calls = []
    system = SimpleNamespace(
        mprotect=lambda start, size, access: calls.append((start.value, size.value, access)),
        sys_icache_invalidate=lambda start, size: calls.append((start.value, size.value)),
    )
    monkeypatch.setattr(loader, "_system", system)
    monkeypatch.setattr(loader, "sys", SimpleNamespace(platform="darwin"))
    start = loader.Code(Image(bytes(100), {"f": 0})).functions["f"]
    assert calls == [(start, 100, 0b101), (start, 100)]


@pytest.mark.parametrize(
    ("name", "probe"),
    [("haswell", r"subq\t\$4096, %rsp.*\n\tmovq\t\$0, \(%rsp\)"), ("cortex-a76", r"xzr, \[sp\]")],
)
def test_a_large_frame_touches_each_page_as_windows_requires(cpu, name, probe):
    (source,) = (x for x in sample_sources(cpu, name) if "reverse_through_an_array" in x)
    assert re.search(probe, Compiler(PROCESSORS[name]).assembly(source))
