"""Writes a small directory that builds, checks and times itself on a GPU. Writing it needs only PyTorch.

python benchmarks/cuda_bundle.py bundle         # on the host
python bundle/run.py                            # on the machine with the GPU
"""

import argparse
import io
import json
import shutil
import warnings
import zlib
from itertools import product
from pathlib import Path

import cuda_run
import numpy as np
import onnx
import torch
from tvm import te

import stridec
from stridec import ops

# Each is checked forward and backward: the image in NHWC, the filters, and the keywords.
LAYERS = {
    "wide": ((2, 14, 14, 64), (96, 64, 3, 3), {"padding": 1}),
    "stem": ((2, 33, 33, 3), (32, 3, 7, 7), {"padding": 3, "stride": 2}),
    "depthwise": ((2, 14, 14, 48), (48, 1, 3, 3), {"padding": 1, "groups": 48}),
}


def export_network(name, batch, precision, options):
    """Compile with a unique tag as each parameter's value, so that the packed weights record its position."""
    case = {"name": f"{name}-{batch}-{precision}", "network": name, "batch": batch, "precision": precision}

    def create_tags(shapes):
        case["parameters"] = shapes
        return (np.arange(sum(map(np.prod, shapes)), dtype="uint32") + cuda_run.FIRST_TAG).view("float32")

    file, image = io.BytesIO(), torch.zeros(batch, 3, options.size, options.size)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(cuda_run.create_network(name, create_tags), (image,), file, dynamo=False, opset_version=17)
    settings = {"target": options.target, "precision": precision, "records": options.records}
    module, directory = (
        stridec.compile(onnx.load_from_string(file.getvalue()), **settings),
        options.directory / case["name"],
    )
    module.export(directory, build=False)
    words = np.frombuffer(module.program.weights, "uint32")
    (directory / "tags.z").write_bytes(zlib.compress(np.diff(words, prepend=np.uint32(0)).tobytes()))
    (directory / "model.weights").unlink()
    return case


def export_layer(name, algorithm, precision, options):
    image, filters, keywords = LAYERS[name]
    x, w = te.placeholder(image, name="x"), te.placeholder(filters, name="w")
    y = ops.conv(x, w, channels_last=True, **keywords)
    dy = te.placeholder(y.shape, name="dy")
    settings = {"target": options.target, "precision": precision, "algorithm": algorithm}
    case = {"name": f"layer-{name}-{algorithm}-{precision}", "convolution": keywords, "precision": precision}
    module = stridec.build([x, w, dy], [y, *stridec.grad(y, [x, w], dy)], **settings)
    module.export(options.directory / case["name"], build=False)
    return case


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", metavar="folder", type=Path)
    parser.add_argument("--target", default="cuda-sm90")
    parser.add_argument("--networks", nargs="*", default=["resnet18", "resnet50", "mobilenet_v2"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--precisions", nargs="+", default=list(cuda_run.TOLERANCES))
    parser.add_argument("--size", type=int, default=224, help="of the image")
    parser.add_argument("--records", help="tuning records to compile with")
    options = parser.parse_args()

    layers = [("depthwise", "auto", "fp32"), ("stem", "col2im", "fp32")]
    layers += product(("wide", "stem"), ("direct", "indirect", "im2col"), options.precisions)
    cases = [export_layer(*parameters, options) for parameters in layers]
    for parameters in product(options.networks, options.batches, options.precisions):
        cases.append(export_network(*parameters, options))
        print(cases[-1]["name"], flush=True)
    (options.directory / "cases.json").write_text(json.dumps(cases))
    shutil.copy(cuda_run.__file__, options.directory / "run.py")
    size = sum(file.stat().st_size for file in options.directory.rglob("*"))
    print(f"{size / 2**20:.1f} MiB. On the machine with the GPU: python {options.directory / 'run.py'}")


if __name__ == "__main__":
    main()
