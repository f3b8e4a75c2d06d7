"""The multiply-accumulate instructions of every architecture. A processor has the rows that its features allow."""

from collections.abc import Container
from dataclasses import dataclass

from stridec.targets.dtype import DType


@dataclass(frozen=True)
class MultiplyAccumulate:
    """In each lane, `total += sum(a[k] * b[k] for k in range(depth))`, with no intermediate overflow or saturation.

    The operands may be stored in narrower types than `a` and `b`, and are then widened in registers.
    """

    a: DType  # of the activations
    b: DType  # of the weights
    accumulator: DType
    depth: int = 1
    intrinsic: str | None = None  # LLVM's name, or the types of PTX's `mma`. If None, the definition above is emitted
    feature: str | None = None  # the extension that provides it, by LLVM name
    vector_bytes: int | None = None  # the only vector size that `intrinsic` takes
    operands: tuple[str, ...] = ("total", "a", "b")  # in the intrinsic's order. Without "total", an addition follows
    is_fused: bool = True  # whether one instruction multiplies and adds, so the product needs no register
    rows: int = 1  # if above 1, the result is the matrix product of this many rows of A and `columns` rows of B
    columns: int = 1
    conversion: str | None = None  # the PTX instruction that rounds float32 operands into one register

    @property
    def precision(self) -> str:
        """The value of the `precision` option that selects it, such as "fp16" or "bf16"."""
        return self.a.replace("tfloat", "tf").replace("bfloat", "bf").replace("float", "fp")


_S8, _U8, _S16, _S32 = DType.INT8, DType.UINT8, DType.INT16, DType.INT32
_F16, _TF32, _F32 = DType.FLOAT16, DType.TFLOAT32, DType.FLOAT32
_Row, _AB = MultiplyAccumulate, ("a", "b")
_FMA = _Row(_F32, _F32, _F32)  # SSE2 splits it in two, which its `fmas_per_cycle` accounts for

# For each architecture and accumulator type, the fastest first.
INSTRUCTIONS = {
    "x86_64": (
        _FMA,
        _Row(_U8, _S8, _S32, 4, "x86.avx512.vpdpbusd.512", "avx512vnni", 64),
        _Row(_U8, _S8, _S32, 4, "x86.avx512.vpdpbusd.256", "avxvnni", 32),
        # vpmaddubsw takes bytes, but its 16-bit sums saturate: 2 * 255 * 127 is more than 32767.
        _Row(_S16, _S16, _S32, 2, "x86.avx512.pmaddw.d.512", "avx512bw", 64, _AB, is_fused=False),
        _Row(_S16, _S16, _S32, 2, "x86.avx2.pmadd.wd", "avx2", 32, _AB, is_fused=False),
        _Row(_S16, _S16, _S32, 2, "x86.sse2.pmadd.wd", None, 16, _AB, is_fused=False),
    ),
    # Where A is the last operand, it may be one lane of a register.
    "aarch64": (
        _FMA,
        _Row(_S8, _S8, _S32, 8, "aarch64.neon.smmla", "i8mm", rows=2, columns=2),
        _Row(_S8, _S8, _S32, 4, "aarch64.neon.sdot", "dotprod", operands=("total", "b", "a")),
        _Row(_S16, _S16, _S32, 1, "aarch64.neon.smull", operands=("b", "a")),  # LLVM folds the addition: smlal
    ),
    "armv7a": (_FMA, _Row(_S16, _S16, _S32, 1, "arm.neon.vmulls", operands=("b", "a"))),
    "nvptx64": (
        _FMA,
        _Row(_TF32, _TF32, _F32, 8, "f32.tf32.tf32.f32", rows=16, columns=8, conversion="cvt.rna.tf32.f32"),
        _Row(_F16, _F16, _F32, 16, "f32.f16.f16.f32", rows=16, columns=8, conversion="cvt.rn.f16x2.f32"),
    ),
}


def list_instructions(architecture: str, features: Container[str], vector_bytes: int) -> tuple[MultiplyAccumulate, ...]:
    return tuple(
        row
        for row in INSTRUCTIONS[architecture]
        if (row.feature is None or row.feature in features) and row.vector_bytes in (None, vector_bytes)
    )
