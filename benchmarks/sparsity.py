"""The speedup of the sparse algorithm over the best other one, by the fraction of zeros in the input.

python benchmarks/sparsity.py
"""

from functools import partial

import harness
import numpy as np
from tuning import Layer

LAYERS = {
    "14², 1024→256, 1x1": Layer(14, 1024, 256, 1),
    "56², 256→64, 1x1": Layer(56, 256, 64, 1),
    "7², 512→512, 3x3": Layer(7, 512, 512, 3),
}
ZERO_FRACTIONS = (0, 0.25, 0.5, 0.75, 0.9)


def main() -> None:
    print(harness.describe_machine(), end="\n\n")
    harness.print_header("Zeros", *(f"{fraction:.0%}" for fraction in ZERO_FRACTIONS))
    for name, layer in LAYERS.items():
        build, (x,) = layer.prepare_build()
        modules, samples, speedups = (build(), build(algorithm="sparse")), np.random.default_rng(0).random(x.shape), []
        for fraction in ZERO_FRACTIONS:
            x[samples < fraction] = 0
            calls = {str(index): partial(module, x) for index, module in enumerate(modules)}
            harness.check_error(name, *(call() for call in calls.values()), tolerance=1e-5)
            dense_time, sparse_time = harness.time_interleaved(calls, repeats=5, seconds=0.05).values()
            speedups.append(f"{dense_time / sparse_time:.2f}x")
        harness.print_row([name, *speedups])


if __name__ == "__main__":
    main()
