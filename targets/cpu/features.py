"""Instruction-set extensions by LLVM name: the /proc/cpuinfo flag of each, and the bit that a library tests."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Feature:
    flag: str  # in /proc/cpuinfo
    register: str  # a variable of templates/cpu_check.c.j2: a CPUID register, or an entry of the auxiliary vector
    bit: int


_X86_64 = {
    "sse3": Feature("pni", "leaf1_ecx", 0),
    "ssse3": Feature("ssse3", "leaf1_ecx", 9),
    "fma": Feature("fma", "leaf1_ecx", 12),
    "sse4.1": Feature("sse4_1", "leaf1_ecx", 19),
    "sse4.2": Feature("sse4_2", "leaf1_ecx", 20),
    "movbe": Feature("movbe", "leaf1_ecx", 22),
    "popcnt": Feature("popcnt", "leaf1_ecx", 23),
    "avx": Feature("avx", "leaf1_ecx", 28),
    "f16c": Feature("f16c", "leaf1_ecx", 29),
    "bmi": Feature("bmi1", "leaf7_ebx", 3),
    "avx2": Feature("avx2", "leaf7_ebx", 5),
    "bmi2": Feature("bmi2", "leaf7_ebx", 8),
    "avx512f": Feature("avx512f", "leaf7_ebx", 16),
    "avx512dq": Feature("avx512dq", "leaf7_ebx", 17),
    "avx512cd": Feature("avx512cd", "leaf7_ebx", 28),
    "avx512bw": Feature("avx512bw", "leaf7_ebx", 30),
    "avx512vl": Feature("avx512vl", "leaf7_ebx", 31),
    "avx512vnni": Feature("avx512_vnni", "leaf7_ecx", 11),
    "avxvnni": Feature("avx_vnni", "leaf7_1_eax", 4),
    "lzcnt": Feature("abm", "extended1_ecx", 5),
}

_AARCH64 = {
    "neon": Feature("asimd", "hwcap", 1),
    "lse": Feature("atomics", "hwcap", 8),
    "fullfp16": Feature("asimdhp", "hwcap", 10),
    "rdm": Feature("asimdrdm", "hwcap", 12),
    "rcpc": Feature("lrcpc", "hwcap", 15),
    "sha3": Feature("sha3", "hwcap", 17),
    "dotprod": Feature("asimddp", "hwcap", 20),
    "sve": Feature("sve", "hwcap", 22),
    "i8mm": Feature("i8mm", "hwcap2", 13),
    "bf16": Feature("bf16", "hwcap2", 14),
}

_ARMV7 = {"neon": Feature("neon", "hwcap", 12), "vfp4": Feature("vfpv4", "hwcap", 16)}

FEATURES = {"x86_64": _X86_64, "aarch64": _AARCH64, "armv7a": _ARMV7}
