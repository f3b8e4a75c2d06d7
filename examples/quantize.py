"""From a float ImageNet model to an int8 library, by way of ONNX Runtime's quantizer.

pip install pillow onnxruntime
python examples/quantize.py "$(python benchmarks/zoo.py resnet18)" photos/ out/
"""

import sys
from pathlib import Path

import numpy as np
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from PIL import Image, ImageOps

import stridec

model_file, photo_directory, output_directory = map(Path, sys.argv[1:])
original = stridec.compile(model_file)
(x,) = original.manifest.inputs


def load_image(path: Path) -> np.ndarray:
    photo = np.float32(ImageOps.fit(Image.open(path).convert("RGB"), x.shape[:1:-1]))
    return np.float32((photo - (123.675, 116.28, 103.53)) / (58.395, 57.12, 57.375)).transpose(2, 0, 1)[None]


images = [load_image(path) for path in sorted(photo_directory.iterdir())]
feeds = ({x.name: image} for image in images)


class Calibration(CalibrationDataReader):
    """The quantizer finds each tensor's range from these images, so they must be representative."""

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(feeds, None)


quantized_file = output_directory.with_name(f"{output_directory.name}.onnx")
quantize_static(model_file, quantized_file, Calibration(), per_channel=True)

model = stridec.compile(quantized_file)
model.export(output_directory)
match_count = sum(model(image).argmax() == original(image).argmax() for image in images)
print(f"{match_count} of {len(images)} photographs keep their class")
