"""`stridec.load`."""

import os
from pathlib import Path

from stridec.runtime.cpu_module import ExportedCpuModule
from stridec.runtime.module import Module
from stridec.targets.artifact import export_directory


def load(folder: str | os.PathLike[str], name: str | None = None, *, threads: int | None = None) -> Module:
    """Load the export in `folder`. `name` selects one of several models; `threads` is the maximum thread count."""
    with export_directory.lock_for_reading(Path(folder)):
        manifest = export_directory.read_manifest(Path(folder), name)
        if manifest.architecture == "nvptx64":
            from stridec.runtime.cuda_module import ExportedCudaModule

            return ExportedCudaModule(Path(folder).absolute(), manifest)
        return ExportedCpuModule(Path(folder).absolute(), manifest, threads)
