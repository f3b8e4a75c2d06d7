"""Implements ONNX's backend interface, which ONNX's test runner uses."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from stridec.api import compile
from stridec.frontends.onnx import load_onnx
from stridec.frontends.onnx.signature import get_runtime_inputs
from stridec.frontends.onnx.unsupported import UnsupportedModelError
from stridec.frontends.onnx.values import widen_to_float32
from stridec.runtime.module import Module
from stridec.targets.errors import Error


class PreparedModel(base.BackendRep):
    """Compiles at `run`, once for each set of input shapes and of the input values that determine shapes."""

    def __init__(self, model: onnx.ModelProto, options: dict[str, Any]) -> None:
        self._model, self._options = model, options
        self._input_names = [value.name for value in get_runtime_inputs(model.graph)]
        self._folded: set[str] = set()
        self._modules: dict[tuple[Any, ...], Module] = {}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        arrays = self._bind_inputs(inputs)
        module = self._get_or_compile(arrays)
        results = module(*(widen_to_float32(array) for name, array in arrays.items() if name not in self._folded))
        outputs = self._model.graph.output
        typed = map(_cast_to_declared, results if isinstance(results, tuple) else [results], outputs, strict=True)
        return base.namedtupledict("Outputs", [value.name for value in outputs])(*typed)

    def _bind_inputs(self, inputs: Any) -> dict[str, np.ndarray]:
        if not isinstance(inputs, Mapping):
            arrays = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(arrays) != len(self._input_names):
                raise Error(f"the inputs are {self._input_names}, and {len(arrays)} were given")
            inputs = dict(zip(self._input_names, arrays, strict=True))
        if inputs.keys() != set(self._input_names):
            raise Error(f"the inputs are {self._input_names}, not {list(inputs)}")
        return {name: np.asarray(inputs[name]) for name in self._input_names}

    def _get_or_compile(self, arrays: dict[str, np.ndarray]) -> Module:
        while True:
            key = tuple((a.shape, name in self._folded and a.tobytes()) for name, a in arrays.items())
            try:
                if key not in self._modules:
                    self._modules[key] = self._compile(arrays)
                return self._modules[key]
            except UnsupportedModelError as error:
                if error.needed_inputs <= self._folded:
                    raise
                self._folded |= error.needed_inputs

    def _compile(self, arrays: dict[str, np.ndarray]) -> Module:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        model.graph.initializer.extend(onnx.numpy_helper.from_array(arrays[name], name) for name in self._folded)
        shapes = {name: array.shape for name, array in arrays.items() if name not in self._folded}
        return compile(model, shapes=shapes, **self._options)


def _cast_to_declared(array: np.ndarray, output: onnx.ValueInfoProto) -> np.ndarray:
    element_type = output.type.tensor_type.elem_type
    return array.astype(onnx.helper.tensor_dtype_to_np_dtype(element_type), copy=False) if element_type else array


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """The keywords are options of `stridec.compile`."""
        if not cls.supports_device(device):
            raise Error(f"the backend's device is 'CPU', not {device!r}")
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}  # test runner options
        return PreparedModel(load_onnx(model), options)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        opset = onnx.helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=False))
        declared = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in arrays.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", declared, results), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
