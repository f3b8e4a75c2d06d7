"""Published architectures as ONNX files, exported on first use. Only exporting needs PyTorch.

python benchmarks/zoo.py resnet18 resnet50      # prints each file's path
"""

import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx

CACHE = Path.home() / ".cache" / "stridec-benchmarks"
EXPORTERS = ("torchscript", "dynamo")

PRETRAINED = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2_100": "mobilenetv2_100.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "mobilenetv3_small_100": "mobilenetv3_small_100.lamb_in1k",
}
BENCHMARKED = (*PRETRAINED, "squeezenet1_1", "shufflenet_v2_x1_0")

# The rest have seeded random weights.
TORCHVISION = ("squeezenet1_1", "shufflenet_v2_x1_0", "densenet121", "regnet_y_400mf", "resnext50_32x4d")
TIMM = (
    "convnext_atto",
    "ghostnet_100",
    "inception_v3",
    "mixnet_s",
    "mobilevit_xxs",
    "repvgg_a0",
    "resnest14d",
    "tf_efficientnet_lite0",
    "vit_tiny_patch16_224",
)
ASSEMBLED = {  # in architectures.py, with the shape of one sample
    "unet": (3, 128, 128),
    "deeplabv3": (3, 256, 256),
    "ssdlite": (3, 320, 320),
    "fcos": (3, 256, 256),
    "espcn": (1, 128, 128),
    "crnn": (1, 32, 128),
    "m5": (1, 16000),
}
ARCHITECTURES = (*PRETRAINED, *TORCHVISION, *TIMM, *ASSEMBLED)

_LIGHT_MODEL_DIRECTORY = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
CLASSICS = tuple(sorted(path.stem for path in _LIGHT_MODEL_DIRECTORY.glob("*.onnx")))


def get_input_shape(name: str) -> tuple[int, ...]:
    return ASSEMBLED.get(name, (3, 224, 224))


def create_torch_model(name: str) -> Any:
    """Return the model in inference mode."""
    import architectures
    import timm
    import torch
    import torchvision

    torch.manual_seed(0)
    if name in PRETRAINED:
        return timm.create_model(PRETRAINED[name], pretrained=True).eval()
    if name in ASSEMBLED:
        model = getattr(architectures, name)()
    else:
        model = timm.create_model(name) if name in TIMM else torchvision.models.get_model(name)
    return architectures.randomize_and_calibrate(model, torch.randn(2, *get_input_shape(name)))


def get_onnx_path(name: str, exporter: str = "torchscript") -> Path:
    """Return the model's file, exporting it if necessary. Its input is `x`; from TorchScript, the batch is free."""
    path = CACHE / (f"{name}.onnx" if exporter == "torchscript" else f"{name}.{exporter}.onnx")
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial_path = path.with_suffix(".partial")
        _export_model(name, exporter, partial_path)
        partial_path.rename(path)
    return path


def get_resized_path(name: str, size: int) -> Path:
    """Return the model's file for `size` x `size` images. The model must end in a global pooling."""
    if get_input_shape(name)[-1] == size:
        return get_onnx_path(name)
    model, path = onnx.load(get_onnx_path(name)), CACHE / f"{name}.{size}.onnx"
    for dimension in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dimension.dim_value = size
    onnx.save(model, path)
    return path


def _export_model(name: str, exporter: str, path: Path) -> None:
    import torch

    if exporter == "torchscript":
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": {"x": {0: "batch"}}}
    else:
        options = {"dynamo": True, "external_data": False, "verbose": False}
    example = torch.zeros(1, *get_input_shape(name))
    torch.onnx.export(create_torch_model(name), (example,), path, input_names=["x"], output_names=["y"], **options)


def load_classic(name: str) -> onnx.ModelProto:
    """Load a graph that `onnx` ships, with its constant weights randomized and its softmax removed."""
    model, rng = onnx.load(_LIGHT_MODEL_DIRECTORY / f"{name}.onnx"), np.random.default_rng(0)
    graph = model.graph
    shapes = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    factors = {name for n in graph.node if n.op_type in ("BatchNormalization", "Unsqueeze") for name in n.input}
    for node in list(graph.node):
        if node.op_type == "Softmax":
            node.op_type = "Identity"
            del node.attribute[:]
        if node.op_type == "ConstantOfShape":
            shape = shapes[node.input[0]]
            weight = rng.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(shape[1:]))
            if len(shape) == 1:
                weight = 0.5 + rng.random(shape, np.float32) / 2 if node.output[0] in factors else weight / 10
            graph.initializer.append(onnx.numpy_helper.from_array(weight, node.output[0]))
            graph.node.remove(node)
    model.ir_version = 4  # from which on weights need not be listed as inputs
    return model


if __name__ == "__main__":
    for model_name in sys.argv[1:] or BENCHMARKED:
        print(get_onnx_path(model_name))
