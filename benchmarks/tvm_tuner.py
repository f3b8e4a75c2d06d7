"""A channels-last convolution on one thread, tuned by TVM's MetaSchedule, free to lay out its weights."""

import os
import time
from pathlib import Path

import numpy as np
import tvm
from harness import Benchmark
from tvm import te, topi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

_BATCH_SIZE = 64  # MetaSchedule's default


def tune_convolution(
    x: np.ndarray, w: np.ndarray, stride: int, seconds: float, directory: Path
) -> tuple[np.ndarray, Benchmark, int]:
    """Return the best schedule's result, a call of it to time, and the number of trials."""
    os.environ["TVM_NUM_THREADS"] = "1"
    is_depthwise = w.shape[1] == 1
    w = np.ascontiguousarray(w.transpose((2, 3, 0, 1) if is_depthwise else (2, 3, 1, 0)))
    image, weights = te.placeholder(x.shape, name="x"), te.placeholder(w.shape, name="w")
    convolve = topi.nn.depthwise_conv2d_nhwc if is_depthwise else topi.nn.conv2d_nhwc
    y = convolve(image, weights, stride, len(w) // 2, 1)
    function = te.create_prim_func([image, weights, y]).with_attr("layout_free_buffers", [1])
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": 1})

    @derived_object
    class TimedSearch(ms.search_strategy.PySearchStrategy):
        """MetaSchedule's evolutionary search, with a deadline."""

        def __init__(self) -> None:
            self.search = ms.search_strategy.EvolutionarySearch()

        def _initialize_with_tune_context(self, context):
            self.search._initialize_with_tune_context(context)

        def pre_tuning(self, *arguments):
            self.search.pre_tuning(*arguments)
            self.deadline = time.monotonic() + seconds  # start-up is not counted, and the last iteration may overrun

        def post_tuning(self):
            self.search.post_tuning()

        def generate_measure_candidates(self):
            return self.search.generate_measure_candidates() if time.monotonic() < self.deadline else None

        def notify_runner_results(self, candidates, results):
            self.search.notify_runner_results(candidates, results)

        def clone(self):
            return TimedSearch()

    def build(module: tvm.IRModule, target: tvm.target.Target, _: object) -> tvm.runtime.Module:
        """MetaSchedule's default build, without an import of GPU intrinsics that costs 19 seconds per iteration."""
        return tvm.tirx.build(RemoveWeightLayoutRewriteBlock(True)(module), target=target)

    builder = ms.builder.LocalBuilder(max_workers=1, f_build=build)
    options = {"strategy": TimedSearch(), "num_trials_per_iter": _BATCH_SIZE, "num_tuning_cores": 1, "seed": 1}
    database = ms.tune_tir(function, target, str(directory), 10**6, builder=builder, **options)
    best = ms.tir_integration.compile_tir(database, function, target).mod

    def bind_kernel(module: tvm.IRModule, *arrays: np.ndarray) -> tuple[Benchmark, list]:
        kernel, tensors = tvm.tirx.build(module, target=target)["main"], list(map(tvm.runtime.tensor, arrays))
        return lambda: kernel(*tensors), tensors

    output = np.zeros(tuple(map(int, y.shape)), "float32")
    run_best, tensors = bind_kernel(best, x, w, output)
    run_best()
    # As in stridec, the weights are packed beforehand, and that is not timed.
    prepacked = RemoveWeightLayoutRewriteBlock(True)(best)
    shape = tuple(map(int, ms.arg_info.ArgInfo.from_prim_func(prepacked["main"])[1].shape))
    return tensors[-1].numpy(), bind_kernel(prepacked, x, np.resize(w, shape), output)[0], len(database)
