"""Input-output aliases: a training step's state, and gradients accumulated into buffers."""

from collections import defaultdict
from dataclasses import replace

import networkx as nx

from stridec.passes.update_in_place import can_overwrite
from stridec.schedules.ir import Load, Stage, Tensor, apply, binary, select
from stridec.schedules.ir.graph import Graph


def accumulate_outputs(graph: Graph) -> Graph:
    """Make each output the sum of its result and an additional input, which it aliases."""
    stages, aliases = list(graph.stages), {}
    for result in graph.outputs:
        if result is not graph.status:
            total, previous = replace(result), replace(result, name=f"{result.name}/before")
            axes = total.create_axes()
            stages.append(Stage(axes, total[axes], apply("add", previous[axes], result[axes])))
            aliases[total] = previous
    inputs, outputs = (*graph.inputs, *aliases.values()), (*aliases, *filter(None, [graph.status]))
    return replace(graph, inputs=inputs, outputs=outputs, stages=tuple(stages), aliases=aliases)


def guard_aliased_writes(graph: Graph) -> Graph:
    """Make each aliased output keep its old value if a check has failed, for a runtime that cannot stop early."""
    if not (status := graph.status):
        return graph

    def guard_stage(stage: Stage) -> Stage:
        if not (old := graph.aliases.get(stage.output)):
            return stage
        return replace(stage, body=select(binary("eq", status[()], 0), stage.body, old[stage.target.indices]))

    status_stages = dict.fromkeys(replace(graph, outputs=(status,)).with_stages(graph.stages).stages)
    return graph.with_stages([*status_stages, *(guard_stage(s) for s in graph.stages if s not in status_stages)])


def order_aliased_writes(graph: Graph) -> Graph:
    """Order each write to an aliased output after the reads of the old value and after the status.

    If no such order exists, write to a temporary and copy it at the end.
    """
    if not graph.aliases:
        return graph
    stages, dag = list(graph.stages), nx.DiGraph()
    writers: dict[Tensor, list[int]] = defaultdict(list)
    for index, stage in enumerate(stages):
        dag.add_node(index)
        dag.add_edges_from((writer, index) for tensor in stage.inputs for writer in writers[tensor])
        writers[stage.output].append(index)

    copies = []
    for new, old in graph.aliases.items():
        readers = {index for index, stage in enumerate(stages) if old in stage.inputs or stage.output is graph.status}
        readers -= {*writers[new]}
        descendants = set().union(*(nx.descendants(dag, writer) for writer in writers[new]))
        if readers.isdisjoint(descendants) and all(can_overwrite(stages[index], old) for index in writers[new]):
            dag.add_edges_from((reader, writer) for reader in readers for writer in writers[new])
        else:
            temporary, axes = replace(new, name=f"{new.name}/temporary"), new.create_axes()
            stages = [_replace_tensor(stage, new, temporary) for stage in stages]
            copies.append(Stage(axes, new[axes], temporary[axes]))
    return replace(graph, stages=(*(stages[index] for index in nx.lexicographical_topological_sort(dag)), *copies))


def _replace_tensor(stage: Stage, tensor: Tensor, new: Tensor) -> Stage:
    if tensor not in (stage.output, *stage.inputs):
        return stage
    return stage.map(lambda node: new[node.indices] if isinstance(node, Load) and node.tensor is tensor else node)
