"""The overhead of a call from Python, and of the thread pool's barrier.

python benchmarks/overhead.py
"""

import timeit
from dataclasses import replace
from statistics import median

import numpy as np
from tvm import te

import stridec
from stridec.runtime.cpu_module import CpuModule
from stridec.targets.platforms import HOST

STEPS = 1000


def time_step(threads: int) -> float:
    """A kernel of one task ignores the task index, so a step of more tasks repeats it on each thread."""
    x, k = te.placeholder((16, 4096)), te.reduce_axis((0, 4096))
    sums = stridec.build([x], te.compute((16,), lambda i: te.sum(x[i, k], k)), threads=1)
    (step,) = sums.program.steps
    program = replace(sums.program, steps=(replace(step, tasks=threads, scratch_bytes=0),) * STEPS, threads=threads)
    module = CpuModule(program, sums.code, sums.target, sums.report)
    return median(module.time(np.ones((16, 4096), "float32"), repeat=100, threads=threads).runs) / STEPS


def main() -> None:
    x, y = te.placeholder((8,), name="x"), te.placeholder((8,), name="y")
    add = stridec.build([x, y], te.compute((8,), lambda i: x[i] + y[i]))
    a, b, out = np.ones((3, 8), "float32")
    for title, call in (("add(a, b)", lambda: add(a, b)), ("add(a, b, out=out)", lambda: add(a, b, out=out))):
        print(f"{title}: {min(timeit.repeat(call, number=100, repeat=500)) * 1e4:.1f} us")

    # Every thread does the same few microseconds of work, so any time beyond one thread's is the barrier.
    for threads in sorted({2, HOST.count_usable_cores()} - {1}):
        print(f"a barrier of {threads} threads: {(time_step(threads) - time_step(1)) * 1e6:.2f} us")


if __name__ == "__main__":
    main()
