"""The processors that kernels can be built for, under LLVM's names."""

from dataclasses import dataclass
from typing import Literal

from devmem.vendor import Target

Architecture = Literal["x86_64", "aarch64"]


@dataclass(frozen=True)
class Processor:
    name: str
    """The model that code is tuned for. It enables no instruction."""
    architecture: Architecture
    features: frozenset[str]
    """The instruction sets that code may use, beyond SSE2 or NEON."""

    def __str__(self) -> str:
        return " ".join([self.name, self.architecture, *sorted(self.features)])

    def lacks(self, other: "Processor") -> list[str]:
        """What keeps this processor from running the other's code."""
        if other.architecture != self.architecture:
            return [other.architecture]
        return sorted(other.features - self.features)

    def target(self, threads: int = 1) -> Target:
        if "avx512bw" in self.features:
            vector_bytes, registers = 64, 32
        elif "avx2" in self.features:
            vector_bytes, registers = 32, 16
        else:
            vector_bytes, registers = 16, 32 if self.architecture == "aarch64" else 16
        return Target(
            lockstep=1,
            vector_bytes=vector_bytes,
            registers=registers,
            units=threads,
            group_size=1,
            group_memory=64 << 10,
            bindings=16,
            byte_dot=next(iter(self.byte_dots(vector_bytes)), None),
            launch_microseconds=0.7,
            multiply_add=self.architecture == "aarch64" or "fma" in self.features,
            separate_adders=self.name == "znver5",
        )

    def byte_dots(self, vector_bytes: int) -> list[Literal["vnni", "pmaddwd", "sdot", "smull"]]:
        """Its instructions for `dot` on vectors of this size, the fastest first."""
        if self.architecture == "aarch64":
            if vector_bytes != 16:
                return []
            return ["sdot", "smull"] if "dotprod" in self.features else ["smull"]
        if (
            vector_bytes != 16
            and {32: "avx2", 64: "avx512bw"}.get(vector_bytes) not in self.features
        ):
            return []
        vnni = "avx512vnni" in self.features or ("avxvnni" in self.features and vector_bytes < 64)
        return ["vnni", "pmaddwd"] if vnni else ["pmaddwd"]


_CORE2 = "sse3 ssse3"
_V2 = f"{_CORE2} sse4.1 sse4.2 popcnt"
_V3 = f"{_V2} avx f16c avx2 fma bmi bmi2 lzcnt movbe"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"
_ICELAKE = f"{_V4} avx512vnni avx512bitalg avx512ifma avx512vbmi avx512vbmi2 avx512vpopcntdq gfni"
_ARMV8_2 = "lse fullfp16 dotprod"
_MODELS: dict[Architecture, dict[str, str]] = {
    "x86_64": {
        "x86-64": "",
        "core2": _CORE2,
        "nehalem westmere": _V2,
        "silvermont goldmont goldmont-plus": f"{_V2} movbe",
        "sandybridge": f"{_V2} avx",
        "ivybridge": f"{_V2} avx f16c",
        "haswell broadwell skylake": _V3,
        "znver1 znver2 znver3": f"{_V3} sse4a",
        "alderlake": f"{_V3} avxvnni gfni",
        "skylake-avx512": _V4,
        "cascadelake": f"{_V4} avx512vnni",
        "icelake-server": _ICELAKE,
        "znver4": f"{_ICELAKE} sse4a",
        "znver5": f"{_ICELAKE} sse4a avxvnni",
        "sapphirerapids": f"{_ICELAKE} avxvnni avx512fp16",
    },
    "aarch64": {
        "cortex-a53 cortex-a57 cortex-a72 cortex-a73": "",
        "cortex-a55 cortex-a76 cortex-a78 cortex-a78ae neoverse-n1 apple-m1": _ARMV8_2,
        "neoverse-n2 neoverse-v1 neoverse-v2 apple-m2 apple-m3 apple-m4": f"{_ARMV8_2} i8mm",
    },
}
PROCESSORS = {
    name: Processor(name, architecture, frozenset(features.split()))
    for architecture, models in _MODELS.items()
    for names, features in models.items()
    for name in names.split()
}
FEATURES = frozenset().union(*(processor.features for processor in PROCESSORS.values()))
"""Kernels use no others, so a host that is one of these models builds the same code as its name."""
