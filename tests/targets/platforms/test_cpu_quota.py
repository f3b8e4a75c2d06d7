"""Python and the C runtime read the same CPU quota from the same control group files."""

import pytest

from stridec.targets import NAMED_CPUS
from stridec.targets.cpu.sources import render_pool_source
from stridec.targets.platforms import HOST
from stridec.targets.platforms.linux.cpu_quota import apply_cpu_quota
from support.tools import run_tool

CORE_COUNT = 64
V2_MOUNT = "30 20 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "31 20 0:27 {root} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 20 0:28 {root} /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "33 20 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)


def create_v1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": 100000}


CASES = {
    "no files": (None, None, {}, CORE_COUNT),
    "v2 unlimited": ("0::/", V2_MOUNT, {"cpu.max": "max 100000"}, CORE_COUNT),
    "v2 rounds up": ("0::/", V2_MOUNT, {"cpu.max": "250000 100000"}, 3),
    "v2 below one core": ("0::/", V2_MOUNT, {"cpu.max": "1000 100000"}, 1),
    "v2 above the cores": ("0::/", V2_MOUNT, {"cpu.max": "99900000 100000"}, CORE_COUNT),
    "v2 leaf": ("0::/a/b:c", V2_MOUNT, {"a/cpu.max": "800000 100000", "a/b:c/cpu.max": "100000 50000"}, 2),
    "v2 ancestor": ("0::/a/b/c", V2_MOUNT, {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
    "v2 sibling": ("0::/a", V2_MOUNT, {"b/cpu.max": "100000 100000"}, CORE_COUNT),
    "v2 outside the namespace": ("0::/../a", V2_MOUNT, {"cpu.max": "100000 100000"}, CORE_COUNT),
    "v2 escaped": ("0::/", V2_MOUNT.replace("fs/cgroup", r"fs/cgroup/a\040b"), {"a b/cpu.max": "200000 100000"}, 2),
    "v1 unlimited": ("2:cpu,cpuacct:/", V1_MOUNTS.format(root="/"), create_v1_files("cpu,cpuacct", -1), CORE_COUNT),
    "v1 ancestor": (
        "3:cpuset:/other\n2:cpu,cpuacct:/a/b\n0::/",
        V1_MOUNTS.format(root="/"),
        create_v1_files("cpu,cpuacct/a", 500000) | create_v1_files("cpu,cpuacct/a/b", -1),
        5,
    ),
    "v1 container": (
        "2:cpu,cpuacct:/docker/1f/job",
        V1_MOUNTS.format(root="/docker/1f"),
        create_v1_files("cpu,cpuacct", 600000) | create_v1_files("cpu,cpuacct/job", 150000),
        2,
    ),
    "v1 other container": (
        "2:cpu,cpuacct:/docker/1f0",
        V1_MOUNTS.format(root="/docker/1f"),
        create_v1_files("cpu,cpuacct", 100000),
        CORE_COUNT,
    ),
}


@pytest.fixture(scope="module")
def c_program(tmp_path_factory):
    directory = tmp_path_factory.mktemp("quota")
    main = f'int main(int argc, char **argv) {{ printf("%d", apply_cpu_quota(argv[argc - 1], {CORE_COUNT})); }}'
    (directory / "main.c").write_text(render_pool_source(HOST.PLATFORM) + main)
    run_tool("gcc", "-Wall", "-Wextra", "-Werror", "main.c", "-pthread", "-o", "main", cwd=directory)
    return directory / "main"


@pytest.mark.parametrize(("groups", "mounts", "files", "expected"), CASES.values(), ids=CASES)
def test_the_smallest_quota_of_a_group_and_its_ancestors_applies(c_program, tmp_path, groups, mounts, files, expected):
    contents = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    if groups:
        contents |= {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts.rstrip()}
    for name, value in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert apply_cpu_quota(tmp_path, CORE_COUNT) == int(run_tool(c_program, tmp_path)) == expected


def test_a_server_target_defaults_to_the_cores_of_one_socket():
    expected = {"graviton2": 64, "graviton3": 64, "ampere-altra": 80, "sapphire-rapids": 56, "raspberry-pi-5": 4}
    assert {name: NAMED_CPUS[name].cores for name in expected} == expected
