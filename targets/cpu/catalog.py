"""The named processors. To support another, add an entry.

Bandwidths are approximate and per core; they only have to rank tilings.
`cores` is the default thread count: one full socket for a server. A run is also limited to its available cores.
"""

from dataclasses import replace

from stridec.targets.cpu.description import Cpu

KB, MB = 1 << 10, 1 << 20

# LLVM may use whatever `llvm_cpu` implies, and a library checks only `features` before it runs. So x86 models
# all compile for a level of the psABI, whose features are exactly these.
_X86_64_V3 = (
    *("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"),
    *("avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"),
)
_X86_64_V4 = (*_X86_64_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_ARMV8_2 = ("neon", "lse", "rdm", "rcpc", "fullfp16", "dotprod")

X86_AVX2 = Cpu(
    name="x86-avx2",
    architecture="x86_64",
    llvm_cpu="x86-64-v3",
    features=_X86_64_V3,
    cores=4,
    vector_bytes=32,
    vector_registers=16,
    fmas_per_cycle=2,
    fma_latency=4,
    loads_per_cycle=2,
    multiplies_by_lane=False,
    max_passes_nan=False,
    l1_bytes=32 * KB,
    l2_bytes=256 * KB,
    l3_bytes=8 * MB,
    l2_bytes_per_cycle=24,
    l3_bytes_per_cycle=12,
    memory_bytes_per_cycle=5,
)
X86_AVX512 = replace(
    X86_AVX2,
    name="x86-avx512",
    llvm_cpu="x86-64-v4",
    features=_X86_64_V4,
    vector_bytes=64,
    vector_registers=32,
    l2_bytes=1 * MB,
    l2_bytes_per_cycle=32,
    l3_bytes_per_cycle=8,
    memory_bytes_per_cycle=4,
)
X86_SSE2 = replace(  # no fused multiply-add: one multiply and one add each cycle
    X86_AVX2, name="x86-sse2", llvm_cpu="x86-64", features=(), vector_bytes=16, fmas_per_cycle=1
)
X86_AVX_VNNI = replace(X86_AVX2, name="x86-avx-vnni", features=(*_X86_64_V3, "avxvnni"))
X86_AVX512_VNNI = replace(X86_AVX512, name="x86-avx512-vnni", features=(*_X86_64_V4, "avx512vnni"))
ZEN3 = replace(
    X86_AVX2,
    name="zen3",
    cores=8,
    l2_bytes=512 * KB,
    l3_bytes=16 * MB,
    l3_bytes_per_cycle=20,
    memory_bytes_per_cycle=6.5,
)
ZEN4 = replace(  # a 512-bit operation takes two passes through a 256-bit unit
    X86_AVX512_VNNI, name="zen4", cores=8, fmas_per_cycle=1, loads_per_cycle=1, l3_bytes_per_cycle=20
)
ZEN5 = replace(ZEN4, name="zen5", fmas_per_cycle=2, loads_per_cycle=2, l1_bytes=48 * KB)

AARCH64_NEON = Cpu(
    name="aarch64-neon",
    architecture="aarch64",
    llvm_cpu="generic",
    features=("neon",),
    cores=4,
    vector_bytes=16,
    vector_registers=32,
    fmas_per_cycle=2,
    fma_latency=4,
    loads_per_cycle=1,
    multiplies_by_lane=True,
    max_passes_nan=True,
    has_limited_memory=True,
    l1_bytes=32 * KB,
    l2_bytes=256 * KB,
    l3_bytes=1 * MB,
    l2_bytes_per_cycle=12,
    l3_bytes_per_cycle=8,
    memory_bytes_per_cycle=3,
)
AARCH64_DOTPROD = replace(AARCH64_NEON, name="aarch64-dotprod", features=("neon", "dotprod"))
# The A53 and the A72 have no L3: four cores share one L2, which models both levels here.
CORTEX_A53 = replace(
    AARCH64_NEON,
    name="cortex-a53",
    llvm_cpu="cortex-a53",
    fmas_per_cycle=1,
    fma_latency=8,
    loads_per_cycle=0.5,
    l2_bytes=128 * KB,
    l3_bytes=512 * KB,
    l2_bytes_per_cycle=6,
    l3_bytes_per_cycle=6,
    memory_bytes_per_cycle=1.5,
)
CORTEX_A72 = replace(
    AARCH64_NEON,
    name="cortex-a72",
    llvm_cpu="cortex-a72",
    fmas_per_cycle=1,
    fma_latency=7,
    l2_bytes_per_cycle=8,
    memory_bytes_per_cycle=2.5,
)
CORTEX_A76 = replace(
    AARCH64_NEON,
    name="cortex-a76",
    llvm_cpu="cortex-a76",
    features=_ARMV8_2,
    loads_per_cycle=2,
    l1_bytes=64 * KB,
    l2_bytes=512 * KB,
    l3_bytes=2 * MB,
    l2_bytes_per_cycle=20,
    l3_bytes_per_cycle=12,
    memory_bytes_per_cycle=4,
)
NEOVERSE_N1 = replace(
    CORTEX_A76, name="neoverse-n1", llvm_cpu="neoverse-n1", cores=64, l2_bytes=1 * MB, l3_bytes=8 * MB
)
NEOVERSE_V1 = replace(
    NEOVERSE_N1,
    name="neoverse-v1",
    llvm_cpu="neoverse-v1",
    features=(*_ARMV8_2, "sve", "sha3", "i8mm", "bf16"),
    fmas_per_cycle=4,
    loads_per_cycle=3,
    l2_bytes_per_cycle=32,
    memory_bytes_per_cycle=8,
)
ARMV7_NEON = replace(
    CORTEX_A53,
    name="armv7-neon",
    architecture="armv7a",
    llvm_cpu="generic",
    features=("neon", "vfp4"),
    vector_registers=16,
    fmas_per_cycle=0.5,
    multiplies_by_lane=False,  # vfma, unlike the unfused vmla, has no by-lane form
)

# For each architecture, the most capable first.
GENERIC = (X86_AVX512_VNNI, X86_AVX512, X86_AVX_VNNI, X86_AVX2, X86_SSE2, AARCH64_DOTPROD, AARCH64_NEON, ARMV7_NEON)

MODELS = (
    replace(X86_AVX2, name="haswell", fma_latency=5),
    replace(X86_AVX_VNNI, name="alder-lake", loads_per_cycle=3, l1_bytes=48 * KB, l2_bytes=1280 * KB),
    replace(X86_AVX512, name="skylake-server", cores=28),
    replace(X86_AVX512_VNNI, name="ice-lake-server", cores=40, l1_bytes=48 * KB, l2_bytes=1280 * KB),
    replace(X86_AVX512_VNNI, name="sapphire-rapids", cores=56, l1_bytes=48 * KB, l2_bytes=2 * MB),
    *(ZEN3, ZEN4, ZEN5),
    *(CORTEX_A53, CORTEX_A72, CORTEX_A76, NEOVERSE_N1, NEOVERSE_V1),
)

BOARDS = {
    "raspberry-pi-2": ARMV7_NEON,
    "raspberry-pi-3": CORTEX_A53,
    "raspberry-pi-zero-2": CORTEX_A53,
    "raspberry-pi-4": CORTEX_A72,
    "raspberry-pi-5": CORTEX_A76,
    "jetson-nano": CORTEX_A72,  # Cortex-A57, the A72's predecessor, with the same instructions
    "jetson-orin": CORTEX_A76,  # Cortex-A78AE, the A76's successor, likewise
    "graviton2": NEOVERSE_N1,
    "ampere-altra": replace(NEOVERSE_N1, cores=80),
    "graviton3": NEOVERSE_V1,
}

# The /proc/cpuinfo fields that identify the models whose pipelines differ from the generic description.
IDENTITIES = (
    ({"vendor_id": "AuthenticAMD", "cpu family": "26"}, ZEN5),
    ({"vendor_id": "AuthenticAMD", "cpu family": "25"}, ZEN4),
    ({"vendor_id": "AuthenticAMD", "cpu family": "25"}, ZEN3),
    ({"CPU implementer": "0x41", "CPU part": "0xd03"}, CORTEX_A53),
    ({"CPU implementer": "0x41", "CPU part": "0xd08"}, CORTEX_A72),
    ({"CPU implementer": "0x41", "CPU part": "0xd0b"}, CORTEX_A76),
    ({"CPU implementer": "0x41", "CPU part": "0xd0c"}, NEOVERSE_N1),
    ({"CPU implementer": "0x41", "CPU part": "0xd40"}, NEOVERSE_V1),
)
