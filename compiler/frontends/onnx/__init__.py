"""Reads ONNX models into tensor expressions."""

from collections.abc import Mapping, Sequence
from typing import Any

from stridec.frontends.camera import Camera
from stridec.frontends.network import Network
from stridec.frontends.onnx.files import load_onnx
from stridec.frontends.onnx.importer import Importer
from stridec.frontends.onnx.signature import GraphSelection

__all__ = ["load_onnx", "read_model"]


def read_model(
    model: Any,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: Mapping[str, Camera] | None = None,
    outputs: Sequence[str] | None = None,
) -> Network:
    """Import a path, an `onnx.ModelProto` or a `torch.export.ExportedProgram`.

    `shapes` binds free dimensions, `inputs` adds pixel preprocessing to inputs, and `outputs` cuts the
    graph at the named tensors.
    """
    proto = load_onnx(model)
    return Importer(proto).import_network(GraphSelection.from_graph(proto.graph, shapes, inputs, outputs))
