"""A partition as a stock graph that behaves as the host and the card would.

A cluster's ops are not wrapped in a function. They wait for a gate that waits for all the cluster's
inputs, and then for the session's turn on the card. Its outputs are copied once all its ops are
done, and given once all are copied.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from typing import Iterable, Mapping, Sequence

from mx_rec.compat import sessions, tf
from mx_rec.emulator import nodes, supported
from mx_rec.emulator.nodes import Edge, Node
from mx_rec.emulator.partitioning import Cluster, Partition
from mx_rec.emulator.repeating import Loop

SHARED = "mx_rec_shared/"
_FAILED_CHECK = re.compile(r"assertion failed: \[(The dead tensor .*?)\]$", re.MULTILINE)
CLUSTER_ATTRIBUTE = "_npu_cluster"
NOT_RUN = -1

_END = re.compile(r"_(GeOp_\d+)/end")
_SCOPES = re.compile(r"mx_rec_(?:shared|run_\d+)/")
_CARD_CONTAINER = b"emulated.card."
_TURNS = b"emulated.card.launches"
_LOOP_COUNT = b"npu_runconfig/iterations_per_loop"
_DELAYED = ("IteratorGetNext", *supported.CHANNEL_OPS)
_INT64 = tf.int64.as_datatype_enum
_COPIED = {
    dtype.as_datatype_enum
    for dtype in (tf.half, tf.float32, tf.float64, tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8)
} | {tf.bool.as_datatype_enum, tf.bfloat16.as_datatype_enum, tf.complex64.as_datatype_enum}


@dataclasses.dataclass(frozen=True)
class Meter:
    """One launch. Each tensor gives a number of elements, or `NOT_RUN` where it is dead."""

    launched: str
    to_card: Mapping[str, int]
    to_host: Mapping[str, int]


def restored_message(message: str) -> str:
    """An error's message, in the names of the user's graph."""
    return _FAILED_CHECK.sub(r"\1", _restored(message))


def restore_names(metadata: tf.RunMetadata) -> None:
    """The same for what a run recorded. The end of each cluster becomes a `GeOp`."""
    for node in (node for graph in metadata.partition_graphs for node in graph.node):
        node.name, node.input[:] = _restored(node.name), [_restored(name) for name in node.input]
        if _END.fullmatch(node.name):
            node.op = "GeOp"
    for stats in (each for device in metadata.step_stats.dev_stats for each in device.node_stats):
        stats.node_name = _restored(stats.node_name)
        stats.timeline_label = _restored(stats.timeline_label)
    for cost in metadata.cost_graph.node:
        cost.name = _restored(cost.name)


def _restored(text: str) -> str:
    return _SCOPES.sub("", text)


def shared(definitions: Sequence[tf.NodeDef]) -> list[tf.NodeDef]:
    """The first op, to be built once for all runs, since its kernel holds its state."""
    scope = f"{SHARED}{definitions[0].name}/"
    copies = [_renamed(each, scope + each.name) for each in definitions]
    copies[0].name = SHARED + definitions[0].name
    for copy, definition in zip(copies, definitions):
        copy.input.extend(re.sub(r"^\^?", rf"\g<0>{scope}", each) for each in definition.input)
    return copies


class Program:
    """`repeat` and `pause` are the tokens of a `Repeater`'s function and of a `Delays`' one."""

    def __init__(
        self,
        partition: Partition,
        number: int,
        kept_elsewhere: Iterable[Node],
        repeat: bytes,
        pause: bytes | None,
    ) -> None:
        self.scope = f"mx_rec_run_{number}/"
        self.graph_def = tf.GraphDef()
        self.shared_inputs: set[str] = set()
        self.meters: list[Meter] = []
        # All of a cluster runs when any of it does. One in a loop runs when the loop needs it.
        self.ends: list[str] = []
        self.loop: Loop | None = None
        self._partition, self._repeat, self._pause = partition, repeat, pause
        self._shared = set(kept_elsewhere)
        self._made: set[str] = set()
        self._checks = itertools.count()
        # The branches without which a cluster is skipped.
        self._branches: dict[Cluster, nodes.Branches] = {}
        for cluster in partition.clusters:
            self._gates(cluster)
        for node in partition.graph:
            if node not in self._shared:
                self._node(node)

    def name_of(self, node: Node) -> str:
        return (SHARED if node in self._shared else self.scope) + node.name

    def _node(self, node: Node) -> None:
        cluster = self._partition.cluster_of.get(node)
        inputs = [name for edge in node.inputs for name in self._input(edge, cluster)]
        if cluster is not None and not any(self._is_within(e, cluster) for e in node.inputs):
            inputs.append(f"^{self._part(cluster, 'start')}")
        if cluster is not None and self._pause is not None and node.op in _DELAYED:
            inputs.append(self._delay(node, inputs, self._pause))
        self._copy(node, self.name_of(node), inputs, cluster)

    def _delay(self, node: Node, inputs: Sequence[str], token: bytes) -> str:
        name = f"{self.name_of(node)}/_delay"
        after = dict.fromkeys(f"^{nodes.split(each)[0]}" for each in inputs)
        op = self._constant(f"{name}/op", node.name.encode(), list(after))
        return "^" + self._add(name, "PyFunc", [op], token=token, Tin=[nodes.STRING], Tout=[])

    def _is_within(self, edge: Edge, cluster: Cluster) -> bool:
        return self._partition.cluster_of.get(edge.source) is cluster and not edge.is_back_edge

    def _copy(self, node: Node, name: str, inputs: Sequence[str], cluster: Cluster | None) -> None:
        copy = _renamed(node.definition, name)
        copy.input.extend(sorted(inputs, key=lambda each: each.startswith("^")))
        if node.op == nodes.FETCH:
            copy.op = "Identity"
            del copy.attr["index"]
        if cluster is not None:
            copy.attr[CLUSTER_ATTRIBUTE].s = cluster.name.encode()
            if node.op in ("Variable", *nodes.VARIABLES):
                copy.attr["container"].s = _CARD_CONTAINER + node.text("container")
        self.graph_def.node.extend([copy])

    def _input(self, edge: Edge, taker: Cluster | None) -> list[str]:
        giver = self._partition.cluster_of.get(edge.source)
        if giver is taker:
            return [self._source(edge)]
        if taker is not None and edge in self._partition.duplicated:
            return [self._duplicate(edge, taker)]
        if taker is not None and taker is self._partition.repeated:
            given = self._transfer(edge, self._held(edge), taker, "start")
            return [f"^{given}" if edge.is_control else given]
        if edge.is_control:
            return [self._source(edge), *([f"^{self._part(giver, 'end')}"] if giver else [])]
        on_host = self._on_host(edge)
        return [on_host if taker is None else self._transfer(edge, on_host, taker, "start")]

    def _source(self, edge: Edge) -> str:
        name = self.name_of(edge.source)
        name = f"^{name}" if edge.is_control else f"{name}:{edge.port}"
        if edge.source in self._shared:
            self.shared_inputs.add(name)
        return name

    def _on_host(self, edge: Edge) -> str:
        giver = self._partition.cluster_of.get(edge.source)
        if giver is None:
            return self._source(edge)
        copy = self._transfer(edge, self._source(edge), giver, "done")
        return self._add(
            f"{copy}/given", "Identity", [copy, f"^{self._part(giver, 'end')}"], T=edge.dtype
        )

    def _held(self, edge: Edge) -> str:
        """An input of the repeated cluster, as a tensor that can be fed. A control edge gets one."""
        name = f"{self.scope}{edge.source.name}/_held_{edge.port}"
        if edge.is_control:
            return self._constant(name, 0, [self._source(edge)])
        return self._add(name, "Identity", [self._on_host(edge)], T=edge.dtype)

    def _duplicate(self, edge: Edge, cluster: Cluster) -> str:
        name = self._part(cluster, f"own/{edge.source.name}")
        if name not in self._made:
            self._made.add(name)
            after = [f"^{self._part(cluster, 'start')}"]
            if edge.source.op == "Const":
                after.append(f"^{self.name_of(edge.source)}")
            self._copy(edge.source, name, after, cluster)
        return f"^{name}" if edge.is_control else name

    def _transfer(self, edge: Edge, tensor: str, cluster: Cluster, gate: str) -> str:
        return self._add(
            self._part(cluster, f"at_{gate}/{edge.source.name}_{edge.port}"),
            "DeepCopy" if edge.dtype in _COPIED else "Identity",
            [tensor, f"^{self._part(cluster, gate)}"],
            T=edge.dtype or _INT64,
        )

    def _gates(self, cluster: Cluster) -> None:
        start, end = self._part(cluster, "start"), self._part(cluster, "end")
        arrivals = list(dict.fromkeys(self._arrival(edge) for edge in cluster.inputs))
        last = [n for n in cluster.members if not any(self._stays(e, cluster) for e in n.outputs)]
        work = [f"^{self.name_of(node)}" for node in last]
        if any(edge.loops for edge in cluster.inputs):
            self._constant(start, 0, arrivals)
        else:
            ready = self._settled(self._part(cluster, "ready"), 0, arrivals)
            turn = self._turn(cluster, [f"^{ready}", *self._input_checks(cluster, last)])
            if cluster is self._partition.repeated:
                self.loop = self._loop(cluster, turn, last)
                self._add(start, "Identity", [self.loop.gate], T=_INT64)
            else:
                self._constant(start, 0, [turn])
            self._meter(cluster)
            work += self._output_checks(cluster)
        done = self._add(self._part(cluster, "done"), "Merge", [start, *work], T=_INT64, N=1)
        # An output may share a variable's memory, which a later cluster could write.
        outputs = filter(self._partition.is_copied, cluster.outputs)
        copies = {f"^{self._transfer(e, self._source(e), cluster, 'done')}" for e in outputs}
        self._add(end, "Merge", [done, *sorted(copies)], T=_INT64, N=1)

    def _turn(self, cluster: Cluster, after: Sequence[str]) -> str:
        """A session's launches take turns, from whichever run they come."""
        mutex = self._add(f"{self.scope}_turns", "MutexV2", [], shared_name=_TURNS)
        lock = self._add(self._part(cluster, "turn"), "MutexLock", [mutex, *after])
        inputs = [lock, f"^{self._part(cluster, 'end')}"]
        self.ends.append(self._add(f"{lock}/over", "ConsumeMutexLock", inputs))
        return f"^{lock}"

    def _loop(self, cluster: Cluster, turn: str, last: Sequence[Node]) -> Loop:
        name = self._part(cluster, "loop")
        ticket = self._add(f"{name}/ticket", "Placeholder", [], dtype=_INT64)
        variable = self._add(
            f"{name}/count",
            "VarHandleOp",
            [turn],
            container=_CARD_CONTAINER,
            shared_name=_LOOP_COUNT,
            dtype=_INT64,
            shape=tf.TensorShape([]),
        )
        is_loaded = self._add(f"{name}/is_loaded", "VarIsInitializedOp", [variable])
        switch = self._add(f"{name}/switch", "Switch", [variable, is_loaded], T=nodes.RESOURCE)
        count = self._add(f"{name}/read", "ReadVariableOp", [f"{switch}:1"], dtype=_INT64)
        inputs = {self._held(edge): edge.dtype or _INT64 for edge in cluster.inputs}
        earlier = self._add(
            f"{name}/earlier_iterations",
            "PyFunc",
            [ticket, self._or_not_run(count), *inputs],
            token=self._repeat,
            Tin=[_INT64, _INT64, *inputs.values()],
            Tout=[],
        )
        gate = self._settled(f"{name}/gate", 0, [turn, f"^{earlier}"])
        return Loop(ticket, gate, inputs, [self.name_of(node) for node in last])

    def _stays(self, edge: Edge, cluster: Cluster) -> bool:
        return self._partition.cluster_of.get(edge.target) is cluster

    def _arrival(self, edge: Edge) -> str:
        giver = self._partition.cluster_of.get(edge.source)
        name = f"^{self._part(giver, 'end') if giver else self.name_of(edge.source)}"
        if edge.source in self._shared:
            self.shared_inputs.add(name)
        return name

    def _input_checks(self, cluster: Cluster, last: Sequence[Node]) -> list[str]:
        """TensorFlow skips a cluster with a dead input. These fail where that would lose work."""
        wanted = [*last, *(edge.source for edge in cluster.outputs)]
        checks, witnesses, self._branches[cluster] = [], [], frozenset()
        for edge in {edge.name: edge for edge in cluster.inputs}.values():
            giver = self._partition.cluster_of.get(edge.source)
            branches = edge.branches if giver is None else self._branches.get(giver)
            if not branches:
                continue
            witnesses.append(f"^{self._part(giver, 'launched')}" if giver else self._witness(edge))
            self._branches[cluster] |= branches
            lost = next((node for node in wanted if not branches <= node.branches), None)
            if lost is not None:
                why = f"enters {cluster.name}, so TensorFlow would skip it all, {lost.name} too"
                zero = self._constant(self._part(cluster, "zero"), 0)
                checks.append(self._check(edge, witnesses[-1], zero, why))
        self._constant(self._part(cluster, "launched"), 0, list(dict.fromkeys(witnesses)))
        return checks

    def _output_checks(self, cluster: Cluster) -> list[str]:
        """A cluster that runs gives all its outputs, and lets all run that wait for it."""
        why = f"would leave {cluster.name}, and a card cannot give one"
        edges = {
            edge.name: edge
            for edge in cluster.outputs
            if not edge.branches <= self._branches[cluster]
            and (self._partition.is_copied(edge) or not _is_dead_anyway(edge))
        }
        return [
            self._check(e, self._witness(e), self._launched(cluster), why) for e in edges.values()
        ]

    def _check(self, edge: Edge, witness: str, expected: str, why: str) -> str:
        name = f"{self.scope}_check_{next(self._checks)}"
        message = (
            f"The dead tensor {edge.name} {why}. It is in a branch that was not taken. Keep a v1 "
            f"cond wholly on the host or wholly on the card, or build it with control flow v2."
        )
        found = self._or_not_run(self._constant(f"{name}/live", 0, [witness]))
        holds = self._add(f"{name}/holds", "Equal", [found, expected], T=_INT64)
        text = self._constant(f"{name}/message", message.encode())
        return "^" + self._add(name, "Assert", [holds, text], T=[nodes.STRING])

    def _launched(self, cluster: Cluster) -> str:
        launched = self._part(cluster, "launched")
        return self._or_not_run(launched) if self._branches[cluster] else launched

    def _witness(self, edge: Edge) -> str:
        """A control input that is dead when the edge is, which one from a Switch is not."""
        if edge.is_control:
            return self._source(edge)
        name = f"{self.scope}{edge.source.name}/_witness_{edge.port}"
        return "^" + self._add(name, "Identity", [self._source(edge)], T=edge.dtype)

    def _meter(self, cluster: Cluster) -> None:
        def sizes(edges: Iterable[Edge]) -> dict[str, int]:
            copied = [
                e
                for e in edges
                if self._partition.is_copied(e) and e.dtype not in nodes.NOT_NUMBERS
            ]
            return {self._size(edge): tf.as_dtype(edge.dtype).size for edge in copied}

        self.meters.append(
            Meter(self._launched(cluster), sizes(cluster.inputs), sizes(cluster.outputs))
        )

    def _size(self, edge: Edge) -> str:
        name = f"{self.scope}{edge.source.name}/_size_{edge.port}"
        size = self._add(name, "Size", [self._on_host(edge)], T=edge.dtype, out_type=_INT64)
        return self._or_not_run(size) if edge.branches else size

    def _or_not_run(self, tensor: str) -> str:
        otherwise = self._settled(f"{tensor}/otherwise", NOT_RUN, [f"^{tensor}"])
        return self._add(f"{tensor}/either", "Merge", [tensor, otherwise], T=_INT64, N=2)

    def _settled(self, name: str, value: int, after: Sequence[str]) -> str:
        """`value`, once each of `after` has run or is dead: a Merge waits for both alike."""
        return self._add(
            name, "Merge", [self._constant(f"{name}/value", value), *after], T=_INT64, N=1
        )

    def _constant(self, name: str, value: int | bytes, after: Sequence[str] = ()) -> str:
        tensor = tf.make_tensor_proto(value, tf.string if isinstance(value, bytes) else tf.int64)
        return self._add(name, "Const", after, dtype=tensor.dtype, value=tensor)

    def _add(self, name: str, op: str, inputs: Sequence[str], **attributes: object) -> str:
        if name in self._made:
            return name
        self._made.add(name)
        node = self.graph_def.node.add(name=name, op=op, input=inputs, device=sessions.HOST)
        for key, value in attributes.items():
            if key == "value":
                node.attr[key].tensor.CopyFrom(value)
            elif key == "N":
                node.attr[key].i = value
            elif isinstance(value, bytes):
                node.attr[key].s = value
            elif isinstance(value, tf.TensorShape):
                node.attr[key].shape.CopyFrom(value.as_proto())
            elif isinstance(value, list):
                node.attr[key].list.SetInParent()
                node.attr[key].list.type.extend(value)
            else:
                node.attr[key].type = value
        return name

    def _part(self, cluster: Cluster, part: str) -> str:
        return f"{self.scope}_{cluster.name}/{part}"


def _is_dead_anyway(edge: Edge) -> bool:
    """Of an edge that carries no tensor: whether the ops behind it have another from its branch."""
    users = [e.target for e in edge.target.outputs] if edge.target.op == "Const" else [edge.target]
    return all(
        user.op not in nodes.MERGES
        and any(
            edge.branches <= each.branches and not each.is_control and each.source.op != "Const"
            for each in user.inputs
        )
        for user in users
    )


def _renamed(definition: tf.NodeDef, name: str) -> tf.NodeDef:
    """A copy with no inputs. A resource that was known by the op's name still is."""
    copy = tf.NodeDef(name=name, op=definition.op, device=sessions.HOST)
    for key, value in definition.attr.items():
        if key not in ("_class", "_output_shapes"):
            copy.attr[key].CopyFrom(value)
    key = "var_name" if definition.op == "TemporaryVariable" else "shared_name"
    if key in copy.attr and not copy.attr[key].s and definition.op != "OneShotIterator":
        copy.attr[key].s = definition.name.encode()
    return copy
