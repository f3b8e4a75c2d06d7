"""A program of three steps whose kernels are C, to test the runtime independently of the compiler.

y = reverse(x * weights) + b, and total = sum(y). A missing barrier or a shared scratch slot corrupts y.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from stridec import targets
from stridec.runtime.cpu_module import CpuModule
from stridec.targets.artifact.program import Address, Program, State, StateTensor, Step, TensorSpec
from stridec.targets.cpu.machine_code import MachineCode, get_symbol_name
from stridec.targets.execution import processes
from stridec.targets.platforms import HOST

SIZE, CHUNK = 208, 16

KERNELS = f"""
#pragma GCC visibility push(hidden)
int {get_symbol_name("scale")}(const float *x, const float *w, float *out, volatile float *scratch, int task) {{
  for (int i = 0; i < {CHUNK}; i++) scratch[i] = x[task * {CHUNK} + i] * w[task * {CHUNK} + i];
  for (int i = 0; i < {CHUNK}; i++) out[task * {CHUNK} + i] = scratch[i];
  return 0;
}}
int {get_symbol_name("flip")}(const float *in, const float *b, float *y, void *scratch, int task) {{
  y[task] = in[{SIZE - 1} - task] + b[task];
  return 0;
}}
int {get_symbol_name("sum")}(const float *y, float *total, void *scratch, int task) {{
  *total = 0;
  for (int i = 0; i < {SIZE}; i++) *total += y[i];
  return 0;
}}
int {get_symbol_name("descend")}(const float *x, const float *rate, float *w, float *loss, void *scratch, int task) {{
  *loss = w[0];
  w[0] -= *rate * *x, w[{CHUNK}] += 1;
  return 0;
}}
int {get_symbol_name("add")}(const float *x, float *y, void *scratch, int task) {{
  y[task] += x[task];
  return 0;
}}
"""


def build_fixture_module(target="native", threads=3, factor=1, names=("x", "b", "y", "total"), cc=None):
    """The weights are `factor * arange(SIZE)`."""
    cpu = targets.find_target(target)
    with processes.create_temporary_directory() as directory:
        compiler = cc or [processes.ZIG, "clang", f"--target={HOST.PLATFORM.triples[cpu.architecture]}"]
        processes.run([*compiler, "-O1", "-fPIC", "-c", "-x", "c", "-", "-o", "k.o"], directory, KERNELS.encode())
        code = MachineCode(((directory / "k.o").read_bytes(),))
    x, b, y, total = Address("input", 0), Address("input", 1), Address("output", 0), Address("output", 1)
    scaled = Address("workspace", 0)
    specs = [TensorSpec(name, (13, 16) if i < 3 else (), "float32") for i, name in enumerate(names)]
    program = Program(
        inputs=tuple(specs[:2]),
        outputs=tuple(specs[2:]),
        steps=(
            Step("scale", "scale", (x, Address("weights", 0), scaled), SIZE // CHUNK, 4 * SIZE, 4 * CHUNK),
            Step(names[2], "flip", (scaled, b, y), SIZE),
            Step(names[3], "sum", (y, total), 1),
        ),
        weights=(factor * np.arange(SIZE, dtype="float32")).tobytes(),
        workspace_bytes=4 * (SIZE + threads * CHUNK),
        threads=threads,
    )
    report = SimpleNamespace(explain=lambda: "three steps", source=lambda stage: f"the {stage}")
    return CpuModule(program, code, cpu, report)


def replace_program_fields(module, **fields):
    return CpuModule(replace(module.program, **fields), module.code, module.target, module.report)


def build_fixture_train_step(target="native"):
    """Build a step that returns `w[0]` (initially 16), subtracts `learning_rate * x` from it, and counts calls."""
    x, rate, loss = (TensorSpec(name, (), "float32") for name in ("x", "learning_rate", "loss"))
    tensors = (
        StateTensor(TensorSpec("w", (2,), "float32"), 64, "w", is_parameter=True),
        StateTensor(TensorSpec("steps", (), "float32"), 128, "steps", is_parameter=False),
    )
    arguments = Address("input", 0), Address("input", 1), Address("state", 64), Address("output", 0)
    return replace_program_fields(
        build_fixture_module(target),
        inputs=(x, rate),
        outputs=(loss,),
        steps=(Step("descend", "descend", arguments, 1),),
        state=State(tensors, 192, 192, learning_rate=0.5, initial_offset=0, initial_ranges=((0, 128),)),
    )


def build_fixture_accumulator():
    """Build a module that adds `x` to its output."""
    module = build_fixture_module()
    step = Step("add", "add", (Address("input", 0), Address("output", 0)), SIZE)
    inputs, outputs = module.program.inputs[:1], module.program.outputs[:1]
    return replace_program_fields(module, inputs=inputs, outputs=outputs, steps=(step,), accumulates=True)


def create_fixture_inputs(seed=0):
    """Return small integers as float32, so that every sum is exact."""
    return list(np.random.default_rng(seed).integers(-9, 9, (2, 13, 16)).astype("float32"))


def assert_fixture_results(results, x, b, factor=1):
    y = (np.ravel(x) * factor * np.arange(SIZE))[::-1].reshape(13, 16) + np.asarray(b)
    np.testing.assert_array_equal(results[0], y)
    assert results[1] == y.sum()
