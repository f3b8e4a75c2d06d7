"""Compiles a model for a GPU, exports it, and runs it. Only the running needs a GPU.

python examples/cuda.py resnet18.onnx out
"""

import sys

import numpy as np

import stridec

model_file, output_directory = sys.argv[1:]

model = stridec.compile(model_file, target="cuda-sm80", precision="tf32")
model.export(output_directory)  # CUDA source, a header, the weights, and with nvcc the libraries

images = np.random.default_rng(0).standard_normal(model.manifest.inputs[0].shape, "float32")
scores = model(images)  # PyTorch's and CuPy's arrays on the GPU are accepted without a copy
print("classes:", scores.argmax(1).tolist())
print(f"{min(model.time(images, repeat=10).runs) * 1e6:.0f} us a run")
