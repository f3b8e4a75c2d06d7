"""Classifies a photograph with an ImageNet model.

pip install pillow timm
python -c "import timm; print(*timm.data.ImageNetInfo().label_descriptions(), sep='\\n')" > labels.txt
python examples/classify.py "$(python benchmarks/zoo.py resnet18)" photo.jpg labels.txt
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import stridec
from stridec.frontends import Camera

model_file, photo_file, labels_file = sys.argv[1:]

# The library takes raw pixels: normalization and the layout change become part of the model.
pixels = Camera("uint8", "nhwc", mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))
model = stridec.compile(model_file, inputs={"x": pixels})

_, height, width, _ = model.manifest.inputs[0].shape
photo = ImageOps.fit(ImageOps.exif_transpose(Image.open(photo_file)).convert("RGB"), (width, height))
scores = model(np.asarray(photo)[np.newaxis])[0]

exponentials = np.exp(scores - scores.max())
labels = Path(labels_file).read_text().splitlines()
for index in np.argsort(-scores)[:3]:
    print(f"{exponentials[index] / exponentials.sum():6.1%}  {labels[index]}")
