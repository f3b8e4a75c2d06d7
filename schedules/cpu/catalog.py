"""The CPU algorithms that the cost model selects from. On equal cost, the earlier entry is selected."""

from stridec.schedules.algorithm import Algorithm
from stridec.schedules.cpu.fft.algorithm import Fft
from stridec.schedules.cpu.fusion.algorithm import Fused
from stridec.schedules.cpu.fusion.plan import estimate_transfer_cycles
from stridec.schedules.cpu.gemm.direct import Direct
from stridec.schedules.cpu.gemm.im2col import Im2col
from stridec.schedules.cpu.gemm.indirect import Indirect
from stridec.schedules.cpu.gemm.sparse import Sparse
from stridec.schedules.cpu.loop_nest.general import General
from stridec.schedules.cpu.loop_nest.planes import Planes
from stridec.schedules.cpu.loop_nest.scatter import Scatter
from stridec.schedules.cpu.machine import MAX_CHAIN_LENGTH
from stridec.schedules.cpu.winograd.algorithm import Winograd
from stridec.schedules.transforms.col2im import Col2Im
from stridec.schedules.transforms.partial_sums import PartialSums
from stridec.schedules.transforms.separable import Separable
from stridec.schedules.transforms.shuffled import Shuffled
from stridec.schedules.transforms.unfused import Unfused
from stridec.targets.cpu.description import Cpu

ALGORITHMS: tuple[Algorithm[Cpu], ...] = (
    Direct(),
    Im2col(),
    Indirect(),
    Planes(),
    Winograd(),
    Fft(),
    Sparse(),
    General(),
    PartialSums((256, MAX_CHAIN_LENGTH)),
    Separable(),
    Shuffled(),
    Col2Im(),
    Scatter(),
    Fused(),
    Unfused(estimate_transfer_cycles),
)
