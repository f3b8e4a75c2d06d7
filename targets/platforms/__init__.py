"""All that depends on the operating system. Each has a subpackage, which implements `OperatingSystem`.

No pass or schedule depends on the platform. A manifest records it as part of its triple.
"""

import sys

from stridec.targets.errors import Error
from stridec.targets.platforms import linux
from stridec.targets.platforms.description import OperatingSystem, Platform

__all__ = ["HOST", "PLATFORMS", "Platform", "find_platform"]

_SYSTEMS: dict[str, OperatingSystem] = {"linux": linux}  # by `sys.platform`
if sys.platform not in _SYSTEMS:
    raise Error(f"stridec runs on {', '.join(_SYSTEMS)}, and this system is {sys.platform}")

HOST = _SYSTEMS[sys.platform]
PLATFORMS = tuple(system.PLATFORM for system in _SYSTEMS.values())


def find_platform(triple: str) -> Platform:
    for platform in PLATFORMS:
        if triple in platform.triples.values():
            return platform
    raise ValueError(f"no platform has the triple {triple!r}")
