"""The CPU quota of this process's control groups. cpu_quota.h computes the same value in C."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def apply_cpu_quota(root: Path, cores: int) -> int:
    """Return `cores`, or the smallest quota in cores, rounded up, if that is less. /proc and /sys are under `root`.

    A group's quota also limits its descendants, so every visible ancestor counts, in cgroup v1 and v2.
    """
    for directory, is_v2 in _find_group_directories(root):
        names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        fields = [field for name in names for field in _read_text(directory / name).split()]
        if len(fields) == 2 and all(field.isdecimal() and int(field) for field in fields):  # unlimited is "max" or -1
            cores = min(cores, math.ceil(int(fields[0]) / int(fields[1])))
    return cores


def _find_group_directories(root: Path) -> Iterator[tuple[Path, bool]]:
    """Yield the directories of this process's CPU groups and of their ancestors, and whether each is cgroup v2."""
    groups = {}
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)", _read_text(root / "proc/self/cgroup"), re.MULTILINE):
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    # ID PARENT DEVICE MOUNT_ROOT MOUNT_POINT OPTIONS [TAGS...] - TYPE SOURCE SUPER_OPTIONS
    pattern = r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S* (\S+)"
    mounts = re.findall(pattern, _read_text(root / "proc/self/mountinfo"), re.MULTILINE)
    for mount_root, mount_point, file_system, options in mounts:
        is_v2, group = file_system == "cgroup2", groups.get(file_system)
        if group and (is_v2 or "cpu" in options.split(",")) and group.is_relative_to(_unescape_path(mount_root)):
            relative = group.relative_to(_unescape_path(mount_root))
            if ".." not in relative.parts:  # a group outside the cgroup namespace is not under this mount
                for ancestor in (relative, *relative.parents):
                    yield root / _unescape_path(mount_point).lstrip("/") / ancestor, is_v2


def _unescape_path(path: str) -> str:
    """mountinfo writes a space, a tab, a newline or a backslash as a backslash and three octal digits."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read_text(path: Path) -> str:
    """Return "" for a file that is absent or unreadable, as a group without the CPU controller has none."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
