"""Tunes one convolution for a few seconds, and builds it again from the records alone.

python examples/tune.py [SECONDS] [RECORDS]
"""

import sys
from statistics import median

import numpy as np
from tvm import te

import stridec
from stridec import ops

seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 10
records = sys.argv[2] if len(sys.argv) > 2 else "pointwise.tuning.jsonl"

rng = np.random.default_rng(0)
x = te.placeholder((1, 28, 28, 192), name="x")
w = te.placeholder((64, 192, 1, 1), name="w")
y = ops.relu(ops.conv(x, w, channels_last=True))
options = {"constants": {w: rng.standard_normal((64, 192, 1, 1), "float32")}, "threads": 1}

untuned = stridec.build([x], y, **options)
stridec.build([x], y, tune=seconds, records=records, **options)  # a second run resumes the search
tuned = stridec.build([x], y, records=records, **options)  # what a build machine does: no measuring

image = rng.standard_normal((1, 28, 28, 192), "float32")
for name, kernel in (("untuned", untuned), ("tuned", tuned)):
    print(f"{name}: {median(kernel.time(image, repeat=500).runs) * 1e6:.1f} us")
print(tuned.explain())
