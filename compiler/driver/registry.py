"""Selects the back end for a target."""

from stridec import targets
from stridec.driver.backend import AnyBackend
from stridec.driver.cpu_backend import CpuBackend
from stridec.driver.cuda_backend import CudaBackend
from stridec.options import Options
from stridec.schedules.ir.graph import Graph


def create_backend(graph: Graph, options: Options) -> AnyBackend:
    if isinstance(options.target, str) and options.target in targets.GPUS:
        return CudaBackend(options)
    return CpuBackend(options, sum(tensor.nbytes for tensor in graph.constants))
