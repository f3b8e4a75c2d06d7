"""Lowered TIR to CUDA source, using TVM's code generator."""

import numpy as np
import tvm
from tvm import tirx
from tvm.tirx.build import codegen_build

from stridec.targets.cuda.description import Gpu
from stridec.targets.cuda.source import CudaSource, Launch
from stridec.targets.patching import Patch, apply_patches

_PATCHES: tuple[Patch, ...] = (
    # TVM emits a 50-line preamble for NVRTC and Windows. model.cu.j2 has the required definitions from it.
    (r"\A(?s:.*?)#define ushort unsigned short\n#endif\n", "", ""),
    (r'(?m)^extern "C" __global__ .*;\n', "", "__global__"),
    (r'(?m)^extern "C" ', "static ", "__global__"),
    (r"tvm_builtin_(cuda_)?", "", r"\basm\b"),
    # NumPy's decimals give the same bits.
    (r"(0x[0-9a-f.]+p[-+]\d+)f/\*.*?\*/", lambda match: f"{np.float32(float.fromhex(match[1]))!s}f", r"p[-+]\d+f"),
)


def generate_source(functions: dict[str, tirx.PrimFunc], gpu: Gpu, precision: str) -> CudaSource:
    target = tvm.target.Target({"kind": "cuda", "arch": gpu.features[0]})
    attributes = {
        "target": target,
        "calling_conv": int(tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH),
        "tirx.launch_bounds_min_blocks_per_sm": 1,  # else ptxas may spill to fit one more block
    }
    kernels = {name: function.with_attr(attributes | {"global_symbol": name}) for name, function in functions.items()}
    text = apply_patches(codegen_build(tvm.IRModule(kernels), target).inspect_source("cuda"), _PATCHES)
    launches = {
        name: Launch(int(function.attrs["threads"]), int(function.attrs["shared_bytes"]))
        for name, function in functions.items()
    }
    return CudaSource(text.strip(), launches, precision)
