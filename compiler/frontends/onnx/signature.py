"""A model's inputs, with every free dimension bound."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import onnx
from tvm import te

from stridec.frontends.camera import Camera
from stridec.frontends.onnx.graph import collect_read_names, find_needed_nodes
from stridec.frontends.onnx.values import get_compute_dtype
from stridec.ops.stages import Shape, check_size, require_integer
from stridec.targets.errors import Error

DeclaredShape = list[int | str]  # a free dimension is its name, which may be empty


@dataclass(frozen=True)
class BoundInputs:
    placeholders: dict[str, te.Tensor]  # the tensors that the caller passes
    tensors: dict[str, te.Tensor]  # the tensors that the graph reads, after preprocessing
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Signature:
    """The declared types of the inputs, with the user's shapes and preprocessing."""

    declared: dict[str, onnx.TypeProto.Tensor]
    shapes: Mapping[str, Sequence[int]]
    cameras: Mapping[str, Camera]

    @classmethod
    def from_graph(
        cls, graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int]], cameras: Mapping[str, Camera]
    ) -> Self:
        declared = {value.name: value.type.tensor_type for value in get_runtime_inputs(graph)}
        for keyword, argument in (("shapes", shapes), ("inputs", cameras)):
            if not isinstance(argument, Mapping):
                raise Error(f"{keyword} must be a dictionary keyed by the inputs {list(declared)}, not {argument!r}")
            if unknown := [name for name in argument if name not in declared]:
                raise Error(f"the model has no input {unknown[0]!r}; its inputs are {list(declared)}")
        if invalid := [camera for camera in cameras.values() if not isinstance(camera, Camera)]:
            raise Error(f"inputs must map names to stridec.frontends.Camera, not to {invalid[0]!r}")
        return cls(declared, shapes, cameras)

    def bind(self) -> BoundInputs:
        shapes, notes = self._bind_shapes()
        placeholders, tensors = {}, {}
        for name, tensor_type in self.declared.items():
            try:
                dtype = get_compute_dtype(tensor_type.elem_type)
            except Error as error:
                raise Error(f"the input {name!r} must be a tensor of numbers: {error}") from None
            check_size(name, shapes[name])
            if name in self.cameras:
                placeholders[name], tensors[name] = self.cameras[name].declare_input(name, shapes[name], dtype)
                continue
            placeholders[name] = tensors[name] = te.placeholder(shapes[name], dtype, name=str(name))
            if (declared := onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type).name) != dtype:
                notes.append(f"the {declared} input {name!r} is taken as {dtype}, in which the model runs")
        return BoundInputs(placeholders, tensors, tuple(notes))

    def _bind_shapes(self) -> tuple[dict[str, Shape], list[str]]:
        dimensions = {name: _get_dimensions(tensor_type) for name, tensor_type in self.declared.items()}
        specified = [name for name in dimensions if name in self.shapes]
        shapes = {name: _validate_shape(name, self.shapes[name], dimensions[name]) for name in specified}
        extents = {
            label: extent
            for name, shape in shapes.items()
            for label, extent in zip(dimensions[name] or (), shape, strict=False)
            if isinstance(label, str) and label not in ("", "?")
        }
        axes = {name: _find_batch_axis(dims or []) for name, dims in dimensions.items()}
        batch_labels = {dims[axis] for name, dims in dimensions.items() if dims and (axis := axes[name]) is not None}
        notes, flags = [], []
        for name, dims in dimensions.items():
            if name in shapes:
                continue
            free = [extents.get(d, d) if isinstance(d, str) else d for d in (["D0,D1,..."] if dims is None else dims)]
            bound = [
                1 if isinstance(d, str) and (axis == axes[name] or (d and d in batch_labels - {"?"})) else d
                for axis, d in enumerate(free)
            ]
            if any(isinstance(d, str) for d in bound):
                flags.append(_format_shape_flag(name, bound))
                continue
            shapes[name] = tuple(map(int, bound))
            if bound != free:
                notes.append(f"the free batch of {name!r} defaulted to 1; set it with {_format_shape_flag(name, free)}")
        if flags:
            raise Error(f"the model has free dimensions; bind them with {' '.join(flags)} (shapes= in Python)")
        return shapes, notes


@dataclass(frozen=True)
class GraphSelection:
    """The subgraph to compile."""

    signature: Signature
    nodes: list[onnx.NodeProto]
    results: list[str]

    @classmethod
    def from_graph(
        cls,
        graph: onnx.GraphProto,
        shapes: Mapping[str, Sequence[int]] | None,
        cameras: Mapping[str, Camera] | None,
        cut: Sequence[str] | None,
    ) -> Self:
        results = [cut] if isinstance(cut, str) else list(cut or (value.name for value in graph.output))
        nodes = find_needed_nodes(graph, results)
        signature = Signature.from_graph(graph, shapes or {}, cameras or {})
        if undecodable := [name for name in (*signature.declared, *results) if not isinstance(name, str)]:
            raise Error(f"the tensor name {undecodable[0]!r} is not UTF-8 text: the file is damaged")
        if cut:  # drop the inputs that the selected nodes do not read
            used = collect_read_names(nodes, results)
            signature = replace(signature, declared={n: t for n, t in signature.declared.items() if n in used})
        return cls(signature, nodes, results)


def get_runtime_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Return the graph inputs that are not initializers. Older files list their weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def _get_dimensions(proto: onnx.TypeProto.Tensor) -> DeclaredShape | None:
    if not proto.HasField("shape"):
        return None
    # Paddle and others write a free dimension as -1.
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else str(d.dim_param) for d in proto.shape.dim]


def _find_batch_axis(dimensions: DeclaredShape) -> int | None:
    labelled = [axis for axis, d in enumerate(dimensions) if "batch" in str(d).lower()]
    return labelled[0] if labelled else 0 if len(dimensions) > 1 else None


def _validate_shape(name: str, argument: Sequence[int], declared: DeclaredShape | None) -> Shape:
    if not hasattr(argument, "__len__"):
        raise Error(f"the shape of {name!r} must be a sequence of integers, not {argument!r}")
    shape = tuple(require_integer(f"each extent of {name!r}", extent, minimum=0) for extent in argument)
    if declared is not None and (
        len(shape) != len(declared)
        or any(isinstance(d, int) and d != extent for d, extent in zip(declared, shape, strict=True))
    ):
        raise Error(f"the shape {shape} does not match the input {name!r}, declared as {tuple(declared)}")
    return shape


def _format_shape_flag(name: str, dimensions: DeclaredShape) -> str:
    extents = ",".join(str(d).upper() or f"D{axis}" for axis, d in enumerate(dimensions))
    return f"--shape {shlex.quote(f'{name}={extents}')}"
