"""The on-disk cache of compiled modules and kernels. It needs neither TVM nor ONNX, which take seconds to import.

An entry is one zip file, named by a digest of all compilation inputs. It is created by an atomic rename, so any
number of processes can use the directory without a lock.
"""

import hashlib
import os
import pickle
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.metadata import distribution
from itertools import chain
from pathlib import Path
from typing import Any

import stridec.schedules
from stridec import targets
from stridec.options import Options
from stridec.runtime.module import Module
from stridec.targets.errors import Error

_DEFAULT_MEGABYTES = 2000
_MAX_ZIP_HEADER_BYTES = 1000
_ENTRY_NAME = re.compile(r"(module|kernel)-[0-9a-f]{64}")  # only files whose names start like this are ever deleted
_DEPENDENCIES = ("apache-tvm", "apache-tvm-ffi", "networkx", "numpy", "onnx", "ziglang")


def get_or_compile(
    get_key_parts: Callable[[], Iterable[Any]], options: Options, compile_module: Callable[[], Module]
) -> Module:
    """Return the cached module, or store and return the result of `compile_module`.

    `get_key_parts` returns the bytes and picklable values that, with `options`, determine the result.
    """
    if not (key := _compute_key(options, get_key_parts)):
        return compile_module()

    def recompile() -> Module:
        if _compute_key(options, get_key_parts) != key:
            raise Error("the model has changed since this module was compiled, so its sources cannot be regenerated")
        return compile_module()

    entry = _get_directory() / f"module-{key}"
    with suppress(Exception):  # the entry is missing or corrupt
        (module_class, program, code, target, explanation), weights = _read_entry(entry)
        return module_class(replace(program, weights=weights), code, target, _StoredReport(explanation, recompile))
    module = compile_module()
    if _compute_key(options, get_key_parts) == key:  # otherwise a file changed during compilation
        value = type(module), replace(module.program, weights=b""), module.code, module.target, module.explain()
        _write_entry(entry, value, module.program.weights)
    with suppress(OSError):
        _evict_entries(entry.parent, _get_max_bytes())
    return module


@dataclass(frozen=True)
class KernelCache:
    """Single kernels. They do not depend on the values of weights, so a retrained model reuses them."""

    scope: str  # a digest of the compiler and its options

    @classmethod
    def from_options(cls, options: Options, *key_parts: Any) -> KernelCache | None:
        """Return None if the cache is disabled or bypassed."""
        scope = _compute_key(options, lambda: key_parts)
        return cls(scope) if scope else None

    def read_kernel(self, key: str) -> Any:
        """Return None if the entry is missing or corrupt."""
        with suppress(Exception):
            return _read_entry(self._get_entry(key))[0]

    def write_kernel(self, key: str, value: Any) -> None:
        _write_entry(self._get_entry(key), value)

    def _get_entry(self, key: str) -> Path:
        return _get_directory() / f"kernel-{_compute_digest([self.scope, key])}"


def _compute_key(options: Options, get_key_parts: Callable[[], Iterable[Any]]) -> str | None:
    """Return None to bypass the cache."""
    if options.cache and not options.tune and not options.dump_ir and _get_max_bytes():
        with suppress(OSError, ImportError, TypeError, AttributeError, pickle.PicklingError):
            return _compute_digest(chain([_compute_code_digest()], _resolve_options(options), get_key_parts()))
    return None


def _get_directory() -> Path:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.path.expanduser(os.environ.get("STRIDEC_CACHE_DIR") or cache_home / "stridec"))


def _get_max_bytes() -> int:
    megabytes = os.environ.get("STRIDEC_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise Error(f"STRIDEC_CACHE_MB={megabytes!r} must be a non-negative integer, or 0 for no cache")
    return int(megabytes) * 10**6


def _compute_digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part if isinstance(part, bytes | memoryview) else pickle.dumps(part)).digest())
    return digest.hexdigest()


def _compute_code_digest() -> str:
    """Hash the source files instead of the version number, so that editing a checkout invalidates its entries."""
    packages = [Path(path) for package in (stridec, stridec.schedules, targets) for path in package.__path__]
    files = sorted({file for directory in packages for file in directory.rglob("*.py")})
    dependencies = _find_packages()
    if any(path.stat().st_ctime > stridec._IMPORTED_AT for path in (*files, *dependencies.values())):
        raise OSError("installed files have changed since this process imported stridec")
    return _compute_digest([*map(Path.read_bytes, files), *dependencies])


@cache
def _find_packages() -> dict[str, Path]:
    """Map each dependency's name and version to its installation directory."""
    return {
        f"{package.name} {package.version}": Path(str(package.locate_file("")))
        for package in map(distribution, _DEPENDENCIES)
    }


def _resolve_options(options: Options) -> list[Any]:
    """Return the key parts for `options`, with `native` and `records` resolved. The caller covers `choices`."""
    target = repr(targets.find_target(options.target)) if options.target in ("native", *targets.NAMED_CPUS) else None
    records = options.records is not None and Path(options.records).read_bytes()
    return [repr(replace(options, choices={}, records=None)), target, records]


class _StoredReport:
    def __init__(self, explanation: str, recompile: Callable[[], Module]) -> None:
        self._explanation, self._recompile = explanation, recompile

    @cached_property
    def _full_report(self) -> Any:
        return self._recompile().report

    def explain(self) -> str:
        return self._explanation

    def source(self, stage: str) -> str:
        return self._full_report.source(stage)


def _read_entry(entry: Path) -> tuple[Any, bytes]:
    """Return the value and the weights of `entry`, and mark it as recently used."""
    with entry.open("rb") as file, zipfile.ZipFile(file) as archive:  # ZipFile checks each member's CRC
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise PermissionError(f"cache entry {entry} contains code and is owned by another user")
        with suppress(OSError):
            os.utime(entry)
        return pickle.loads(archive.read("value")), archive.read("weights")


def _write_entry(entry: Path, value: Any, weights: bytes | memoryview = b"") -> None:
    """Store `value` unless it exceeds the size limit. Only the owner may read `entry`, since it holds the weights."""
    pickled = pickle.dumps(value)
    if len(pickled) + len(weights) + _MAX_ZIP_HEADER_BYTES > _get_max_bytes():
        return
    with suppress(OSError):  # a full or read-only disk only disables caching
        entry.parent.mkdir(0o700, parents=True, exist_ok=True)
        descriptor, temporary_path = tempfile.mkstemp(dir=entry.parent, prefix=entry.name)
        try:
            with open(descriptor, "wb") as file, zipfile.ZipFile(file, "w") as archive:
                archive.writestr("value", pickled)
                archive.writestr("weights", weights)
            os.replace(temporary_path, entry)
        finally:
            Path(temporary_path).unlink(missing_ok=True)


def _evict_entries(directory: Path, max_bytes: int) -> None:
    """Delete the least recently used files beyond `max_bytes`, including partial writes of killed processes."""
    files = []
    for name in filter(_ENTRY_NAME.match, os.listdir(directory)):
        with suppress(FileNotFoundError):
            files.append((os.stat(file := directory / name), file))
    for status, file in sorted(files, key=lambda pair: -pair[0].st_mtime_ns):
        if (max_bytes := max_bytes - status.st_size) < 0:
            file.unlink(missing_ok=True)
