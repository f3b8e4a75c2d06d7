"""Linux: its object format and C libraries, and the host's description from /proc and /sys."""

import mmap
import os
from contextlib import suppress
from pathlib import Path

from stridec.targets.platforms.description import ObjectFormat, Platform, ProcessorInfo
from stridec.targets.platforms.linux.cpu_quota import apply_cpu_quota

_ELF = ObjectFormat(
    merge_command=("ld.lld", "--relocatable", "--strip-debug"),
    library_name_option="-Wl,-soname,{}",
    library_path_option="-Wl,-rpath,$ORIGIN",
    weights_section='.rodata.weights, "a"',
)

PLATFORM = Platform(
    object_format=_ELF,
    triples={
        "x86_64": "x86_64-linux-gnu",
        "aarch64": "aarch64-linux-gnu",
        "armv7a": "armv7a-linux-gnueabihf",
        "nvptx64": "nvptx64-nvidia-cuda",
    },
    zig_targets={  # 2.17 is the oldest glibc that a library runs on
        "glibc": {
            "x86_64": "x86_64-linux-gnu.2.17",
            "aarch64": "aarch64-linux-gnu.2.17",
            "armv7a": "arm-linux-gnueabihf.2.17",
        },
        "musl": {"x86_64": "x86_64-linux-musl", "aarch64": "aarch64-linux-musl", "armv7a": "arm-linux-musleabihf"},
    },
    system_libc="glibc",
    static_libc="musl",
    shared_library="lib{}.so",
    static_library="lib{}.a",
    executable="{}",
    link_options=("-lm", "-pthread"),
    runs_on_cortex_a53=True,
    runtime_template="platforms/linux/runtime.c.j2",
)


def get_architecture() -> str:
    return os.uname().machine


def count_usable_cores() -> int:
    """Return the number of cores in this process's affinity mask, or its cgroup CPU quota if that is less."""
    return apply_cpu_quota(Path("/"), len(os.sched_getaffinity(0)))


def advise_huge_pages(pages: mmap.mmap) -> None:
    with suppress(OSError):  # a kernel built without transparent huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)


def read_processor_info(root: Path = Path("/")) -> ProcessorInfo:
    """Describe the first processor of the machine whose /proc and /sys are under `root`."""
    first_entry = (root / "proc/cpuinfo").read_text().split("\n\n")[0]
    info = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_entry.split("\n"))}
    sizes, thread_counts = {}, {}
    for size_file in root.glob("sys/devices/system/cpu/cpu0/cache/index*/size"):  # many ARM boards have none
        if size_file.with_name("type").read_text().strip() != "Instruction":
            level = int(size_file.with_name("level").read_text())
            sizes[level] = int(size_file.read_text().strip().removesuffix("K")) * 1024
            thread_mask = size_file.with_name("shared_cpu_map").read_text().replace(",", "")
            thread_counts[level] = int(thread_mask, 16).bit_count()
    cache_bytes = {}
    if sizes.get(1) and sizes.get(2):
        cores_per_l2 = max(1, thread_counts[2] // max(1, thread_counts[1]))  # the threads of one core share its L1 too
        cache_bytes = {1: sizes[1], 2: sizes[2] // cores_per_l2, 3: sizes.get(3) or sizes[2]}
    return ProcessorInfo(info, info.get("flags", info.get("Features", "")).split(), cache_bytes)
