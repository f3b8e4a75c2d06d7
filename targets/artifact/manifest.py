"""The caller-visible metadata of a linked library, and its serialization in an export directory."""

import json
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from stridec.targets.artifact.program import (
    ALIGNMENT,
    Checks,
    CompileSettings,
    Preprocessing,
    Program,
    State,
    StateTensor,
    TensorSpec,
)
from stridec.targets.errors import Error
from stridec.targets.platforms import HOST, PLATFORMS, Platform, find_platform
from stridec.targets.target import Target

FORMAT = 2
MANIFEST_SUFFIX = ".manifest.json"
WEIGHTS_MODES = ("embedded", "file")
LIBCS = (*dict.fromkeys(libc for platform in PLATFORMS for libc in platform.zig_targets), "none")

# For each format after the first: the fields that it added, with their stored values for an older export.
_ADDED_FIELDS: dict[int, dict[str, Any]] = {2: {"settings": None, "checks": None, "step_details": []}}


@dataclass(frozen=True)
class Manifest:
    name: str
    target: str
    triple: str
    features: tuple[str, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    steps: tuple[str, ...]  # the label of each step
    threads: int
    workspace_bytes: int
    weights_bytes: int
    state: State | None
    accumulates: bool
    settings: CompileSettings | None = None  # None in format 1, and unless it comes from `stridec.compile`
    checks: Checks | None = None
    step_details: tuple[tuple[str, str], ...] = ()  # each step's shape and algorithm; empty in format 1
    weights: str = "embedded"
    libc: str = "glibc"
    foreign: bool = False  # compiled on a machine of another architecture
    files: dict[str, int] = field(default_factory=dict)  # an export's other files, each with its CRC-32

    def __post_init__(self) -> None:
        for option, choices in (("weights", WEIGHTS_MODES), ("libc", (*self.platform.zig_targets, "none"))):
            if getattr(self, option) not in choices:
                raise Error(f"{option}={getattr(self, option)!r} is not one of {', '.join(choices)}")

    @classmethod
    def from_program(cls, program: Program, target: Target, platform: Platform) -> Self:
        return cls(
            name="model",
            target=target.name,
            triple=platform.triples[target.architecture],
            features=target.features,
            inputs=program.inputs,
            outputs=program.outputs,
            steps=tuple(step.label for step in program.steps),
            threads=program.threads,
            workspace_bytes=max(program.workspace_bytes, ALIGNMENT),
            weights_bytes=len(program.weights),
            state=program.state,
            accumulates=program.accumulates,
            settings=program.settings,
            checks=program.checks,
            step_details=tuple(step.details for step in program.steps),
            libc=platform.system_libc,
            foreign=target.architecture != HOST.get_architecture(),
        )

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def platform(self) -> Platform:
        return find_platform(self.triple)

    @property
    def shared_library(self) -> str:
        return self.platform.shared_library.format(self.name)

    @property
    def static_library(self) -> str:
        return self.platform.static_library.format(self.name)

    @property
    def weights_file(self) -> str:
        return f"{self.name}.weights"

    @property
    def runner(self) -> str:
        return self.platform.executable.format(f"{self.name}_runner")

    @property
    def explanation_file(self) -> str:
        return f"{self.name}.explain.txt"

    @property
    def is_loadable(self) -> bool:
        """Whether this process can load the shared library."""
        host = HOST.get_architecture(), HOST.PLATFORM, HOST.PLATFORM.system_libc
        return (self.architecture, self.platform, self.libc) == host

    @property
    def has_static_runner(self) -> bool:
        """Whether the runner is statically linked, and so has no dependencies on the board or the emulator."""
        return self.foreign or self.libc == self.platform.static_libc

    @property
    def weights_files(self) -> list[str]:
        return [self.weights_file] if self.weights == "file" else []

    @property
    def runner_files(self) -> list[str]:
        """The runner and the files that it requires in its directory."""
        return [self.runner, *([] if self.has_static_runner else [self.shared_library]), *self.weights_files]

    def write(self, directory: Path) -> None:
        text = json.dumps({"format": FORMAT} | asdict(self), indent=2)
        (directory / f"{self.name}{MANIFEST_SUFFIX}").write_text(text + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            if (stored_format := stored.pop("format")) not in range(1, FORMAT + 1):
                raise Error(
                    f"{path} has format {stored_format}, and this stridec reads 1 to {FORMAT}: compile the model again"
                )
            for version in range(stored_format + 1, FORMAT + 1):
                stored |= _ADDED_FIELDS[version]
            if settings := stored["settings"]:
                stored["settings"] = _parse_settings(settings)
            for key in ("inputs", "outputs"):
                stored[key] = tuple(map(_parse_tensor_spec, stored[key]))
            if state := stored["state"]:
                stored["state"] = _parse_state(_upgrade_format1_state(state) if stored_format == 1 else state)
            stored["step_details"] = tuple(map(tuple, stored["step_details"]))
            if checks := stored["checks"]:
                stored["checks"] = Checks(**checks | {"messages": tuple(checks["messages"])})
            manifest = cls(**stored | {key: tuple(stored[key]) for key in ("features", "steps")})
            if path.name != manifest.name + MANIFEST_SUFFIX or any("/" in file for file in manifest.files):
                raise ValueError("its name does not match the file name, or 'files' contains a path")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Error(f"{path} is not a stridec manifest: {error}") from error
        return manifest

    def matches_checksum(self, directory: Path, file: str) -> bool:
        """Return whether `file` in `directory` matches its recorded checksum."""
        return (directory / file).is_file() and compute_checksum(directory / file) == self.files.get(file)


def _parse_tensor_spec(stored: dict[str, Any]) -> TensorSpec:
    return TensorSpec(stored["name"], tuple(stored["shape"]), stored["dtype"])


def _upgrade_format1_state(stored: dict[str, Any]) -> dict[str, Any]:
    tensors = [
        {
            "spec": spec,
            "offset": offset,
            "key": spec["name"],
            "is_parameter": index < stored["parameters"],
            "aliases": [],
        }
        for index, (spec, offset) in enumerate(stored["tensors"])
    ]
    unchanged = {name: stored[name] for name in ("bytes", "learning_rate", "initial_offset")}
    ranges = [(0, stored["initial_bytes"])]
    return unchanged | {"entries": tensors, "unversioned_bytes": stored["bytes"], "initial_ranges": ranges}


def _parse_state(stored: dict[str, Any]) -> State:
    tensors = tuple(
        StateTensor(**entry | {"spec": _parse_tensor_spec(entry["spec"]), "aliases": tuple(entry["aliases"])})
        for entry in stored["entries"]
    )
    return replace(State(**stored), entries=tensors, initial_ranges=tuple(map(tuple, stored["initial_ranges"])))


def _parse_settings(stored: dict[str, Any]) -> CompileSettings:
    shapes = {name: tuple(shape) for name, shape in stored["shapes"].items()}
    inputs = {
        name: Preprocessing(entry["dtype"], entry["layout"], tuple(entry["mean"]), tuple(entry["std"]))
        for name, entry in stored["inputs"].items()
    }
    return CompileSettings(shapes, inputs, tuple(stored["outputs"]), stored["precision"])


def compute_checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc
