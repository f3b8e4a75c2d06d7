from dataclasses import replace

import pytest
from tvm.target import Target
from tvm.target.codegen import llvm_get_cpu_features, llvm_is_valid_cpu

import stridec
from stridec.targets import NAMED_CPUS, find_target
from stridec.targets.cpu import catalog, host
from stridec.targets.cpu.features import FEATURES
from stridec.targets.platforms import HOST
from stridec.targets.platforms.linux import read_processor_info

AVX2 = "pni ssse3 sse4_1 sse4_2 popcnt avx avx2 fma f16c bmi1 bmi2 abm movbe"
AVX512 = f"{AVX2} avx512f avx512bw avx512cd avx512dq avx512vl"
ARMV8_2 = "fp asimd atomics asimdhp asimdrdm lrcpc asimddp"


@pytest.mark.parametrize("name", ["native", *NAMED_CPUS])
def test_every_processor_is_valid_in_llvm_and_has_runtime_feature_checks(name):
    cpu = find_target(name)
    assert cpu.llvm_cpu == "generic" or llvm_is_valid_cpu(cpu.llvm_cpu, HOST.PLATFORM.triples[cpu.architecture])
    assert set(cpu.features) <= set(FEATURES[cpu.architecture])


@pytest.mark.parametrize("name", [name for name, cpu in NAMED_CPUS.items() if cpu.architecture == "x86_64"])
def test_an_x86_library_checks_every_feature_that_llvm_may_use(name):
    cpu = find_target(name)

    def get_implied_features(llvm_cpu):
        return set(
            llvm_get_cpu_features(
                Target({"kind": "llvm", "mtriple": HOST.PLATFORM.triples[cpu.architecture], "mcpu": llvm_cpu})
            )
        )

    older_than_avx2 = {"crc32", "cx16", "sahf", "xsave"}
    extensions = get_implied_features(cpu.llvm_cpu) - get_implied_features("x86-64") - older_than_avx2
    tuning = ("fast-", "false-deps", "prefer-", "allow-", "evex512", "slow-", "tuning-")
    assert {feature for feature in extensions if not feature.startswith(tuning)} <= set(cpu.features)


def test_an_unknown_target_gets_suggestions():
    with pytest.raises(stridec.Error, match=r"unknown target 'raspberrypi5'; try raspberry-pi-5"):
        find_target("raspberrypi5")
    with pytest.raises(stridec.Error, match=r"unknown target None; try native, "):
        find_target(None)


def create_mock_root(root, cpuinfo, caches=()):
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text(f"processor\t: 0\n{cpuinfo}\n\nprocessor\t: 1\n")
    for index, cache in enumerate(caches):
        directory = root / f"sys/devices/system/cpu/cpu0/cache/index{index}"
        directory.mkdir(parents=True)
        for file, value in zip(("level", "type", "size", "shared_cpu_map"), cache, strict=True):
            (directory / file).write_text(f"{value}\n")
    return root


def format_arm_cpuinfo(part, features):
    return f"Features\t: {features}\nCPU implementer\t: 0x41\nCPU part\t: {part}"


@pytest.mark.parametrize(
    ("cpuinfo", "expected"),
    [
        ("flags\t: sse2 pni ssse3 avx", catalog.X86_SSE2),
        (f"flags\t: {AVX2} avx512f avx512cd", catalog.X86_AVX2),
        (f"vendor_id\t: GenuineIntel\nflags\t: {AVX512}", catalog.X86_AVX512),
        (f"vendor_id\t: AuthenticAMD\ncpu family\t: 25\nflags\t: {AVX2}", catalog.ZEN3),
        (f"vendor_id\t: AuthenticAMD\ncpu family\t: 25\nflags\t: {AVX512} avx512_vnni", catalog.ZEN4),
        (f"flags\t: {AVX2} avx_vnni", catalog.X86_AVX_VNNI),
        (f"flags\t: {AVX512} avx_vnni avx512_vnni", catalog.X86_AVX512_VNNI),
        (format_arm_cpuinfo("0xd03", "fp asimd crc32"), catalog.CORTEX_A53),
        (format_arm_cpuinfo("0xd0b", ARMV8_2), catalog.CORTEX_A76),
        (format_arm_cpuinfo("0xd40", ARMV8_2), catalog.AARCH64_DOTPROD),  # a Neoverse V1 whose kernel has SVE off
        (format_arm_cpuinfo("0xfff", ARMV8_2), catalog.AARCH64_DOTPROD),
    ],
)
def test_host_detection_selects_the_best_supported_description(tmp_path, cpuinfo, expected):
    actual = host.detect_cpu(expected.architecture, read_processor_info(create_mock_root(tmp_path, cpuinfo)))
    assert actual == replace(expected, name="native")


@pytest.mark.parametrize(
    ("caches", "kilobytes"),
    [
        (  # two threads on each core
            [
                (1, "Data", "48K", "01,00000001"),
                (1, "Instruction", "32K", "01,00000001"),
                (2, "Unified", "2048K", "01,00000001"),
                (3, "Unified", "107520K", "ff,ffffffff"),
            ],
            (48, 2048, 16384),
        ),
        ([(1, "Data", "32K", "1"), (2, "Unified", "1024K", "f")], (32, 256, 1024)),  # four cores on one L2
    ],
)
def test_cache_sizes_are_per_core(tmp_path, caches, kilobytes):
    cpu = host.detect_cpu("x86_64", read_processor_info(create_mock_root(tmp_path, f"flags\t: {AVX2}", caches)))
    assert (cpu.l1_bytes >> 10, cpu.l2_bytes >> 10, cpu.l3_bytes >> 10) == kilobytes


def test_an_unsupported_architecture_is_rejected(tmp_path):
    with pytest.raises(stridec.Error, match="this machine is riscv64"):
        host.detect_cpu("riscv64", read_processor_info(create_mock_root(tmp_path, "isa\t: rv64gc")))
