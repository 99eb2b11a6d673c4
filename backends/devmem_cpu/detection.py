"""Finds out which processor this is, without LLVM."""

import ctypes
import re
import sys
from contextlib import suppress
from functools import cache

from devmem.vendor import BackendUnavailable
from devmem_cpu.images import Image, system_convention
from devmem_cpu.loader import Code
from devmem_cpu.prebuilt import support_image
from devmem_cpu.processors import FEATURES, PROCESSORS, Processor

_X86_SOURCE = """
define {convention} void @cpuid(i32 %leaf, i32 %subleaf, ptr %out) nounwind #0 {{
  %registers = call {{i32, i32, i32, i32}} asm "cpuid", "={{ax}},={{bx}},={{cx}},={{dx}},0,2"
      (i32 %leaf, i32 %subleaf)
  store {{i32, i32, i32, i32}} %registers, ptr %out
  ret void
}}
define {convention} i32 @saved_registers() nounwind #0 {{
  %state = call i32 asm "xgetbv", "={{ax}},{{cx}},~{{dx}}"(i32 0)
  ret i32 %state
}}"""
_A, _B, _C, _D = range(4)
_EXTENDED = 0x8000_0000
# By cpuid's leaf, subleaf and register: the bit of each feature.
_X86_BITS = {
    (1, 0, _C): "sse3:0 pclmul:1 ssse3:9 fma:12 sse4.1:19 sse4.2:20 movbe:22 popcnt:23 "
    "osxsave:27 avx:28 f16c:29",
    (7, 0, _B): "bmi:3 avx2:5 bmi2:8 avx512f:16 avx512dq:17 adx:19 avx512ifma:21 clflushopt:23 "
    "clwb:24 avx512cd:28 sha:29 avx512bw:30 avx512vl:31",
    (7, 0, _C): "avx512vbmi:1 avx512vbmi2:6 gfni:8 vaes:9 avx512vnni:11 avx512bitalg:12 "
    "avx512vpopcntdq:14 rdpid:22",
    (7, 0, _D): "avx512fp16:23",
    (7, 1, _A): "avxvnni:4",
    (_EXTENDED + 1, 0, _C): "lzcnt:5 sse4a:6",
}
# The features that need the system to save more registers, by xgetbv's bits for those.
_X86_STATE = {0x06: ("avx", "f16c", "fma"), 0xE6: ("avx512",)}
# What tells a model from the one before it, where kernels use the same instructions on both.
_X86_MARKS = {
    "westmere": "pclmul",
    "goldmont": "sha",
    "goldmont-plus": "rdpid",
    "broadwell": "adx",
    "skylake": "clflushopt",
    "znver2": "clwb",
    "znver3": "vaes",
}

# For each feature: Linux's entry and bit in the auxiliary vector, Apple's name, Windows' number.
_ARM_FEATURES = {
    "lse": (16, 8, "FEAT_LSE", 34),
    "fullfp16": (16, 10, "FEAT_FP16", 67),
    "dotprod": (16, 20, "FEAT_DotProd", 43),
    "i8mm": (26, 13, "FEAT_I8MM", 66),
}
# Arm's own part numbers. Where cores differ, the first one that is present gives the name.
_ARM_PARTS = {
    "0xd4f": "neoverse-v2",
    "0xd40": "neoverse-v1",
    "0xd49": "neoverse-n2",
    "0xd0c": "neoverse-n1",
    "0xd42": "cortex-a78ae",
    "0xd41": "cortex-a78",
    "0xd0b": "cortex-a76",
    "0xd09": "cortex-a73",
    "0xd08": "cortex-a72",
    "0xd07": "cortex-a57",
    "0xd05": "cortex-a55",
    "0xd03": "cortex-a53",
}


@cache
def host_processor() -> Processor:
    machine, bits = _machine(), 8 * ctypes.sizeof(ctypes.c_void_p)
    if bits == 64 and machine.endswith(("x86_64", "amd64")):
        found = _x86_features()
        return Processor(x86_name(found), "x86_64", FEATURES.intersection(found))
    if bits == 64 and machine.endswith(("aarch64", "arm64")):
        Code(Image(bytes(4), {}))  # a system that forbids it is not listed as usable
        return Processor(_arm_name(), "aarch64", arm_features())
    raise BackendUnavailable(
        f"Its kernels run on x86-64 and AArch64, but this is a {bits}-bit Python on {machine}. "
        "Use a 64-bit Python on one of those, or the opencl backend with PoCL."
    )


def _machine() -> str:
    if sys.platform == "win32":  # an emulated Python is told the real machine
        import sysconfig

        return sysconfig.get_platform()
    import platform

    return platform.machine()


def x86_source(convention: str) -> str:
    return _X86_SOURCE.format(convention=convention)


def _x86_features() -> set[str]:
    oldest = PROCESSORS["x86-64"]
    code = Code(support_image(x86_source(system_convention(oldest)), oldest))
    call, registers = ctypes.CFUNCTYPE(None)(code.functions["cpuid"]), (ctypes.c_uint32 * 4)()

    def cpuid(leaf: int, subleaf: int, register: int) -> int:
        call(ctypes.c_uint32(leaf), subleaf, registers)
        return int(registers[register])

    found = set()
    for (leaf, subleaf, register), features in _X86_BITS.items():
        if leaf <= cpuid(leaf & _EXTENDED, 0, _A) and subleaf <= cpuid(leaf, 0, _A):
            word, pairs = cpuid(leaf, subleaf, register), (x.split(":") for x in features.split())
            found |= {name for name, bit in pairs if word >> int(bit) & 1}
    saved_registers = ctypes.CFUNCTYPE(ctypes.c_uint32)(code.functions["saved_registers"])
    saved = saved_registers() if "osxsave" in found else 0
    for needed, prefixes in _X86_STATE.items():
        if saved & needed != needed:
            found = {name for name in found if not name.startswith(prefixes)}
    return found


def x86_name(features: set[str]) -> str:
    """The known model that has the most of these features, and no others."""

    def fits(model: Processor) -> bool:
        marked = model.name not in _X86_MARKS or _X86_MARKS[model.name] in features
        return model.architecture == "x86_64" and model.features <= features and marked

    return max(filter(fits, reversed(PROCESSORS.values())), key=lambda x: len(x.features)).name


def _arm_name() -> str:
    names = []
    if sys.platform == "darwin":
        brand = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()  # "Apple M2 Pro"
        names.append("-".join(brand.lower().split()[:2]))
    with suppress(OSError), open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
        parts = re.findall(r"CPU implementer\s*: 0x41\n(?:.+\n)*?CPU part\s*: (\w+)", file.read())
        names += [name for part, name in _ARM_PARTS.items() if part in parts]
    return next((name for name in names if name in PROCESSORS), "generic")


def arm_features() -> frozenset[str]:
    """What every core has, according to the system."""
    return frozenset(name for name, keys in _ARM_FEATURES.items() if _arm_has(*keys))


def _arm_has(entry: int, bit: int, apple: str, windows: int) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.WinDLL("kernel32").IsProcessorFeaturePresent(windows))
    if sys.platform == "darwin":
        return any(_sysctl(f"hw.optional.arm.{apple}"))
    return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry)) >> bit & 1)


def _sysctl(name: str) -> bytes:
    """Empty if the system does not know the name."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    arguments = value, ctypes.byref(size), None, ctypes.c_size_t(0)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), *arguments)
    return b"" if failed else value.raw[: size.value]
