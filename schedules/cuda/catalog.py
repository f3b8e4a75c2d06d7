"""The algorithms that the cost model chooses among on a GPU. Ties go to the earlier entry."""

from stridec.schedules.algorithm import Algorithm
from stridec.schedules.cuda.gemm.search_space import DIRECT, IM2COL, INDIRECT
from stridec.schedules.cuda.loop_nest.channelwise import Channelwise
from stridec.schedules.cuda.loop_nest.general import General
from stridec.schedules.cuda.loop_nest.scatter import Scatter
from stridec.schedules.transforms.col2im import Col2Im
from stridec.schedules.transforms.partial_sums import PartialSums
from stridec.targets.cuda.description import Gpu

ALGORITHMS: tuple[Algorithm[Gpu], ...] = (
    DIRECT,
    IM2COL,
    INDIRECT,
    Channelwise(),
    General(),
    PartialSums((128, 512, 2048, 8192, 32768)),
    Col2Im(),
    Scatter(),
)
