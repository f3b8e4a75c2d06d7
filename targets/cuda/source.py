"""A program's kernels as CUDA source, and the other source files of an export."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from stridec.targets.artifact import sources
from stridec.targets.artifact.manifest import Manifest
from stridec.targets.artifact.program import Program
from stridec.targets.cuda.description import VECTOR_BYTES, Gpu
from stridec.targets.platforms import HOST, Platform

TRIAL_RUNNER_SOURCE = Path(__file__).with_name("templates") / "runner.cu"


@dataclass(frozen=True)
class Launch:
    """A kernel's launch configuration. Its block count is the step's `tasks`."""

    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class CudaSource:
    kernels: str
    launches: Mapping[str, Launch]
    precision: str  # of the factors in matrix products
    platform: Platform = HOST.PLATFORM  # the host's


def write_sources(program: Program, code: CudaSource, gpu: Gpu, manifest: Manifest, directory: Path) -> list[str]:
    """Write the header, the translation unit, an example and the loader to `directory`, and return their names."""

    def render(template: str, **variables: object) -> str:
        return sources.render(f"cuda/templates/{template}", manifest, gpu=gpu, program=program, code=code, **variables)

    # A tensor that is smaller than a vector is never accessed as one.
    sizes = [spec.bytes for spec in (*manifest.inputs, *manifest.outputs)]
    sizes += [manifest.state.bytes] if manifest.state else []
    unit = render("model.cu.j2", alignments=[min(VECTOR_BYTES, 1 << size.bit_length() >> 1) for size in sizes])
    texts = {
        ".cu": unit,
        ".h": render("model.h.j2", fingerprint=zlib.crc32(unit.encode())),
        "_example.cu": render("example.cu.j2"),
        "_loader.py": Path(__file__).with_name("loader.py").read_text(),
    }
    for suffix, text in texts.items():
        (directory / f"{manifest.name}{suffix}").write_text(text)
    return [f"{manifest.name}{suffix}" for suffix in texts]
