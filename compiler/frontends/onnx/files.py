"""Loads an ONNX model from a path, a proto or a PyTorch program, and diagnoses other file formats."""

import os
import sys
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx.checker import ValidationError

from stridec.frontends.onnx.functions import count_inlined_nodes, inline_functions
from stridec.frontends.onnx.limits import MAX_FILE_BYTES, MAX_NODES
from stridec.targets.errors import Error

_TORCH_HINT = "export the model with torch.onnx.export, or pass torch.export.export(...) to stridec.compile"

# (offset, magic bytes, description of the format)
_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "a Git LFS pointer; fetch the model with `git lfs pull`"),
    (0, b"PK\x03\x04", f"a zip archive, such as a PyTorch .pt or a Keras file; for PyTorch, {_TORCH_HINT}"),
    (0, b"\x80\x02\x8a\x0a", f"a PyTorch checkpoint; {_TORCH_HINT}"),
    (4, b"TFL3", "a TensorFlow Lite model; convert it to ONNX with tf2onnx"),
    (0, b"\x89HDF", "an HDF5 file, as Keras saves; export the model to ONNX"),
    (4, b"ORTM", "in ONNX Runtime's own format; use the .onnx file that it was made from"),
    (8, b'{"', "a safetensors file, which has weights and no graph; export the model to ONNX"),
    (0, b"\x1f\x8b", "a gzip archive; unpack it first"),
    (0, b"<", "a web page or other markup; download the raw file"),
)


def load_onnx(model: Any, *, optimize: bool = True) -> onnx.ModelProto:
    """Return the model with its weights in memory and its local functions inlined. `model` is not modified.

    With `optimize`, PyTorch's exporter may merge parameters, which affects only training.
    """
    if isinstance(model, str | os.PathLike):
        return _read_file(Path(model))
    if isinstance(model, onnx.ModelProto):
        return _validate_and_inline(model, "the model")
    if is_exported_program(model):
        return translate_program(model, optimize=optimize)
    raise Error(f"model must be a path, onnx.ModelProto or torch.export.ExportedProgram, not {type(model).__name__}")


def is_exported_program(model: Any) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].export.ExportedProgram)


def get_opsets(model: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}


def _read_file(path: Path) -> onnx.ModelProto:
    try:
        with path.open("rb") as file:
            _reject_other_formats(path, file.peek(64))
            if path.stat().st_size > MAX_FILE_BYTES:
                raise Error(f"{path} is over ONNX's limit of 2 GiB; save its weights as external data")
            model = onnx.load_model_from_string(file.read())
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        raise Error(f"{path} is not an ONNX model, or is truncated or damaged") from None
    model = _validate_and_inline(model, str(path))
    try:
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
    except (ValidationError, OSError, ValueError, TypeError, RuntimeError) as error:
        raise Error(f"cannot load the external data of {path}, which must be in the same directory: {error}") from None
    return model


def _reject_other_formats(path: Path, header: bytes) -> None:
    if not header:
        raise Error(f"{path} is empty")
    for offset, magic, description in _OTHER_FORMATS:
        if header.startswith(magic, offset):
            raise Error(f"{path} is not an ONNX model: it is {description}")


def _validate_and_inline(model: onnx.ModelProto, label: str) -> onnx.ModelProto:
    if not model.graph.output or not model.opset_import:
        missing = "opset" if model.graph.output else "graph with outputs"
        raise Error(f"{label} has no {missing}: it is not an ONNX model, or is truncated")
    if (opset := get_opsets(model).get("", 1)) > (max_opset := onnx.defs.onnx_opset_version()):
        raise Error(f"{label} uses opset {opset}; the installed onnx package supports opsets up to {max_opset}")
    if (count := count_inlined_nodes(model)) > MAX_NODES:
        raise Error(f"{label} has {count:,} nodes, over the limit of {MAX_NODES:,}")
    if not model.functions:
        return model
    try:
        return inline_functions(model)
    except (ValidationError, RuntimeError, ValueError) as error:
        raise Error(f"cannot inline the functions of {label}: {error}") from None


def translate_program(program: Any, **options: Any) -> onnx.ModelProto:
    """Convert with PyTorch's ONNX exporter, which covers thousands of ATen operators and tracks their changes."""
    import torch

    try:
        exported = torch.onnx.export(program, dynamo=True, verbose=False, **options)
    except ImportError as error:
        raise Error(f"compiling from PyTorch needs `pip install stridec[torch]`: {error}") from None
    except torch.onnx.OnnxExporterError as error:
        raise Error(f"PyTorch cannot translate this program: {error.__cause__ or error}") from None
    graph = exported.model.graph
    for value in (value for node in graph for value in node.outputs if value.name in graph.initializers):
        value.name += "/result"  # the exporter gives the call `x.mean()` and the buffer `self.mean` the same name
    return _validate_and_inline(exported.model_proto, "the exported program")
