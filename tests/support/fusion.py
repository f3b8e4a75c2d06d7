"""Queries on the fusion groups of a compiled module."""

from stridec.schedules.ir import Storage


def count_groups(module, storage):
    """Count the fused kernels whose first intermediate has `storage`."""
    calls = [call for call in module.report.calls if call.decision.config.algorithm == "fused"]
    return sum(call.problem.stage.storage[0] is Storage[storage.upper()] for call in calls)


def count_epilogue_reductions(module):
    """Return the largest number of epilogue reductions in one member."""
    return max(len(member.epilogue_reductions) for stage in module.report.fused.stages for member in stage.members)
