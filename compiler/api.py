"""`build` and `compile`. Both import TVM lazily, so that a cache hit does not pay for the import."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stridec.driver.cache import get_or_compile
from stridec.driver.interpreter_settings import configure_interpreter
from stridec.driver.tvm_import import import_tvm
from stridec.options import Options
from stridec.runtime.module import Module
from stridec.targets.artifact.program import CompileSettings

if TYPE_CHECKING:
    from tvm import te

_MAX_FILE_BYTES = 1 << 31


@configure_interpreter()
def build(
    inputs: te.Tensor | Sequence[te.Tensor],
    outputs: te.Tensor | Sequence[te.Tensor],
    *,
    constants: Mapping[te.Tensor, Any] | None = None,
    **options: Any,
) -> Module:
    """Compile tensor expressions. `inputs` are placeholders in call order; `constants` gives values to others."""
    from stridec.driver.pipeline import compile_graph
    from stridec.frontends.te.graph_builder import TranslatedGraph, as_tensors, make_unique_names

    validated = Options.from_keywords(options)
    inputs, outputs = as_tensors("inputs", inputs), as_tensors("outputs", outputs)
    names = make_unique_names([str(tensor.name) for tensor in (*inputs, *outputs)])
    named_tensors = list(zip(names, (*inputs, *outputs), strict=True))
    named_inputs, named_outputs = dict(named_tensors[: len(inputs)]), dict(named_tensors[len(inputs) :])
    reading = TranslatedGraph.from_te(named_inputs, named_outputs, constants or {})
    return compile_graph(reading.graph, validated, reading.resolve_overrides(validated.choices))


@configure_interpreter()
def compile(
    model: Any,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    **options: Any,
) -> Module:
    """Compile an ONNX file, an `onnx.ModelProto` or a `torch.export.ExportedProgram`.

    `shapes` binds free dimensions, `inputs` adds camera preprocessing, and `outputs` selects a subgraph.
    """
    validated = Options.from_keywords(options)

    def compile_model(*, cache_module: bool) -> Module:
        import_tvm()
        from stridec.driver.pipeline import compile_graph, compile_module
        from stridec.frontends.onnx import read_model
        from stridec.frontends.te.graph_builder import TranslatedGraph

        network = read_model(model, shapes=shapes, inputs=inputs, outputs=outputs)
        reading = TranslatedGraph.from_te(network.inputs, network.outputs, network.constants, network.checks)
        recorded = CompileSettings(
            shapes={name: tuple(map(int, shape)) for name, shape in (shapes or {}).items()},
            inputs={name: camera.to_preprocessing() for name, camera in (inputs or {}).items()},
            outputs=(outputs,) if isinstance(outputs, str) else tuple(outputs or ()),
            precision=validated.precision,
        )
        arguments = reading.graph, validated, reading.resolve_overrides(validated.choices), network.notes, recorded
        return compile_graph(*arguments) if cache_module else compile_module(*arguments)

    def iterate_key_parts() -> Iterator[Any]:
        yield from (Path(model).read_bytes(), shapes, inputs, outputs, validated.choices)

    if validated.cache and _is_self_contained_file(model):
        model = os.path.abspath(model)  # `source` may read it again, from another working directory
        return get_or_compile(iterate_key_parts, validated, lambda: compile_model(cache_module=False))
    return compile_model(cache_module=True)


def _is_self_contained_file(model: Any) -> bool:
    """Return whether `model` is a readable file without external data, which ONNX marks with the key "location"."""
    if not isinstance(model, str | os.PathLike) or not os.path.isfile(model) or not os.access(model, os.R_OK):
        return False
    return os.path.getsize(model) < _MAX_FILE_BYTES and b"\x08location" not in Path(model).read_bytes()
