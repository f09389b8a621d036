"""One run's graph, cut into clusters as Huawei's plug-in cuts it. Nothing here runs an op."""

from __future__ import annotations

import collections
import dataclasses

from mx_rec.compat import tf
from mx_rec.compat.graph_defs import library_of
from mx_rec.compat.plugin import CARD_OP
from mx_rec.compat.session_runs import LOOP_OP
from mx_rec.compat.walks import reach
from mx_rec.emulator import clustering, eligibility, nodes, supported
from mx_rec.emulator.nodes import Edge, Node, invalid
from mx_rec.emulator.settings import Settings
from mx_rec.log import logger

# Their host kernels do nothing.
_ONLY_ON_CARD = ("GetNext", "OutfeedEnqueueOp", "HcomAllToAllV", *supported.CHANNEL_OPS)
_INPUTS = ("Const", "Placeholder")


@dataclasses.dataclass(eq=False, repr=False)
class Cluster:
    """It starts when all of `inputs` exist, and then `outputs` exist all at once."""

    name: str
    members: list[Node]
    inputs: list[Edge] = dataclasses.field(default_factory=list)
    outputs: list[Edge] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, repr=False)
class Partition:
    graph: list[Node]
    clusters: list[Cluster]
    cluster_of: dict[Node, Cluster]
    # The edges whose source, a variable or a constant, is built again in the target's cluster.
    duplicated: set[Edge] = dataclasses.field(default_factory=set)
    # The host's ops and the clusters, each after those that it waits for.
    waits: dict[Node | Cluster, set[Node | Cluster]] = dataclasses.field(default_factory=dict)
    repeated: Cluster | None = None  # The one that runs `iterations_per_loop` times.

    def unit_of(self, node: Node) -> Node | Cluster:
        return self.cluster_of.get(node, node)

    def is_copied(self, edge: Edge) -> bool:
        """Of an edge into or out of a cluster: whether it carries a tensor."""
        return not edge.is_control and edge not in self.duplicated


def partition(graph_def: tf.GraphDef, settings: Settings) -> Partition:
    """`graph_def` is pruned, and has a `_Retval` for each fetch. Raises what the plug-in raises."""
    graph = nodes.parse(graph_def)
    _check_iterators(graph, settings)
    eligible = eligibility.eligible(graph, library_of(graph_def), settings)
    groups = clustering.clusters(graph, eligible, settings.is_mixed)
    clusters = [Cluster(f"GeOp_{number}", members) for number, members in enumerate(groups)]
    result = Partition(graph, clusters, {node: c for c in clusters for node in c.members})
    if clusters and settings.is_mixed:
        _duplicate(result, settings)
    _cut(result)
    _check_names(result)
    _order(result)
    for cluster in clusters:
        _check_loops(cluster)
    _check_card_ops(result)
    if settings.iterations > 1:
        result.repeated = _repeated(result, settings)
    return result


def _check_iterators(graph: list[Node], settings: Settings) -> None:
    if settings.iterations > 1 and any(node.op == "OneShotIterator" for node in graph):
        raise invalid(
            "iterator_per_loop only support 1 when using OneShotIterator\nThe plug-in would abort "
            "the process. Use an initializable iterator."
        )


def _repeated(result: Partition, settings: Settings) -> Cluster | None:
    end = next((node for node in result.graph if node.name == LOOP_OP), None)
    reads_on_host = not settings.sends_batches_to_card and any(
        node.op == "IteratorGetNext" for node in result.graph
    )
    if end is None or settings.is_mixed or reads_on_host:
        return None
    step = reach([end], lambda node: [edge.source for edge in node.inputs])
    on_host = [n for n in result.graph if n in step and n not in result.cluster_of]
    acting = sorted((n for n in on_host if n.op not in _INPUTS), key=lambda n: not n.is_stateful)
    if acting:
        logger.warning(
            "A card repeats only the cluster of %s, and %d ops of this step are on the host, such "
            "as '%s'. They run once for all of a run's iterations.",
            LOOP_OP,
            len(acting),
            acting[0].name,
        )
    cluster = result.cluster_of.get(end)
    # One that lies in a v1 loop of the host's is that loop's to repeat.
    return None if cluster is None or any(edge.loops for edge in cluster.inputs) else cluster


def _duplicate(result: Partition, settings: Settings) -> None:
    for node in result.graph:
        is_variable = node.op in nodes.VARIABLES and not settings.has_variables_on_host
        for edge in node.outputs if is_variable or node.op == "Const" else ():
            if is_variable and not edge.is_by_reference:
                continue
            cluster = result.cluster_of.get(edge.target)
            if cluster is None and is_variable:
                raise invalid(
                    f"Ref Tensors (e.g., Variables) output: {edge.target.name} is not in white "
                    f"list\nThis {edge.target.op} is on the host, and takes the variable "
                    f"'{node.name}' by reference. In mixed mode variables are on the card, so every "
                    f"op that takes one has to be there too, or else set variable_placement='Host'."
                )
            if cluster is not None and cluster is not result.cluster_of.get(node):
                result.duplicated.add(edge)


def _cut(result: Partition) -> None:
    for edge in (edge for node in result.graph for edge in node.inputs):
        giver, taker = result.cluster_of.get(edge.source), result.cluster_of.get(edge.target)
        if giver is taker or (edge in result.duplicated and edge.source.op != "Const"):
            continue
        if edge.takes_ref:
            raise invalid(
                f"Ref Tensors (e.g., Variables) are not supported as "
                f"{'results' if giver else 'args'}: tensor {edge.name}, dst is {edge.target.name}\n"
                f"A ref cannot enter or leave a cluster, and a host op lies between these two."
            )
        stand_for_one_op = _is_card_op(edge.source) and _is_card_op(edge.target)
        if edge.is_by_reference and not stand_for_one_op:
            raise invalid(
                f"The resource {edge.name} would enter or leave a cluster on its way to "
                f"'{edge.target.name}', and a handle means nothing on the other side. Keep host ops "
                f"from between the two, or use mix_compile_mode=True."
            )
        if giver:
            giver.outputs.append(edge)
        if taker:
            taker.inputs.append(edge)


def _is_card_op(node: Node) -> bool:
    return nodes.has_flag(node.definition, CARD_OP)


def _check_names(result: Partition) -> None:
    """The plug-in names the Identity through which a cluster reads a ref after the source alone."""
    readers: dict[Node, set[tuple[Cluster, int]]] = collections.defaultdict(set)
    for cluster in result.clusters:
        for edge in cluster.inputs:
            if edge.gives_ref:
                readers[edge.source].add((cluster, edge.port))
    for source, found in readers.items():
        if len(found) > 1:
            raise invalid(
                f"Node '{source.name}_dummyIdentity' is not unique\n{len(found)} clusters read "
                f"'{source.name}' by value, and it is in none of them. Read it through a "
                f"RefIdentity that depends on the reader's other inputs."
            )


def _order(result: Partition) -> None:
    waits = {
        unit: {result.unit_of(e.source) for e in unit.inputs if not e.is_back_edge}
        for unit in dict.fromkeys(map(result.unit_of, result.graph))
    }
    result.waits = {unit: waits[unit] for unit in nodes.in_order(waits)}
    if len(result.waits) < len(waits):
        stuck = [each.members[-1].name for each in result.clusters if each not in result.waits]
        raise invalid(
            f"{len(waits) - len(result.waits)} nodes in a cycle\nThe plug-in merged clusters that "
            f"had no path between them, and now these wait for each other: those of {stuck}. Order "
            f"their work with a control dependency."
        )
    result.clusters = [unit for unit in result.waits if isinstance(unit, Cluster)]
    for number, cluster in enumerate(result.clusters):
        cluster.name = f"GeOp_{number}"


def _check_loops(cluster: Cluster) -> None:
    edges = {edge.loops: edge for edge in (*cluster.inputs, *cluster.outputs)}
    if len(edges) > 1:
        first, second, *_ = (
            f"{edge.name} is in frame '{edge.loops[-1] if edge.loops else ''}'"
            for edge in edges.values()
        )
        raise invalid(
            f"{cluster.name} has inputs from different frames, or outputs in them: {first}, and "
            f"{second}.\nA cluster's edge cuts through a v1 loop. Keep the whole loop on one side, "
            f"or build it with control flow v2."
        )


def _check_card_ops(result: Partition) -> None:
    for node in result.graph:
        is_cards = node.op in _ONLY_ON_CARD or (node.is_stateful and _is_card_op(node))
        if is_cards and node not in result.cluster_of:
            raise invalid(
                f"'{node.name}' works only on the card, and this run leaves it on the host, where "
                f"the plug-in's kernel does nothing. Build it outside without_npu_compile_scope, "
                f"and do not run it with an iterator's initializer. If a host op lies between it "
                f"and the card's other ops, take that out, or use mix_compile_mode=True."
            )
