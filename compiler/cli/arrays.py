"""Reads input tensors from NumPy files and writes output tensors to them."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from stridec.cli.paths import check_not_an_input
from stridec.runtime.arguments import Parameter, bind_arguments
from stridec.runtime.module import Module
from stridec.targets.artifact.manifest import Manifest
from stridec.targets.artifact.staging import write_file
from stridec.targets.errors import Error


def read_inputs(files: Sequence[Path], manifest: Manifest) -> list[np.ndarray]:
    """Load the inputs of `manifest` from `files`: .npy files by position, .npz files by name."""
    positional, named = [], {}
    for file in files:
        try:
            stored = np.load(file)
            if isinstance(stored, np.ndarray):
                positional.append(stored)
            else:
                with stored:
                    named.update(stored)
        except OSError as error:
            raise Error(f"cannot read {file}: {error.strerror or error}") from error
        except (EOFError, ValueError, zipfile.BadZipFile) as error:
            raise Error(f"{file} is not a complete .npy or .npz file of numeric arrays") from error
    parameters = [Parameter("input", spec) for spec in manifest.inputs]
    return list(map(Parameter.to_input_array, parameters, bind_arguments(parameters, positional, named), strict=True))


def run_module(module: Module, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    results = module(*inputs)
    names = [spec.name for spec in module.manifest.outputs]
    return dict(zip(names, results if isinstance(results, tuple) else [results], strict=True))


def check_output_file(path: Path, input_files: Sequence[Path], manifest: Manifest) -> None:
    """Raise if `path` is an input, or its suffix names no format that can hold the outputs of `manifest`."""
    check_not_an_input(path, input_files)
    if path.suffix.lower() not in (".npy", ".npz"):
        raise Error(f"cannot write {path}: its suffix selects the format, and must be .npy or .npz")
    if path.suffix.lower() == ".npy" and len(manifest.outputs) != 1:
        names = ", ".join(spec.name for spec in manifest.outputs)
        raise Error(
            f"cannot write {path}: a .npy file holds one array, and the model has {len(manifest.outputs)} outputs "
            f"({names}). Use -o {path.with_suffix('.npz')}"
        )


def save_outputs(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Write one array as .npy, or any number by name as .npz. `path` must have passed `check_output_file`."""
    content = io.BytesIO()
    if path.suffix.lower() == ".npy":
        (array,) = arrays.values()
        np.save(content, array)
    else:
        # `np.savez` takes names as keywords, and so cannot store a tensor called "file".
        with zipfile.ZipFile(content, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    write_file(path, content.getvalue())
