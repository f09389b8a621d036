"""The graph that the plug-in is handed for one run: pruned, and then optimized by Grappler."""

from __future__ import annotations

import copy
from typing import Any, Collection, Sequence

from mx_rec.compat import sessions, tf
from mx_rec.compat.graph_defs import library_of, node_of
from mx_rec.compat.walks import reach
from mx_rec.emulator import nodes

_PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
# Every op is on one CPU device by then, shapes are inferred anew, and If and While stay whole.
_DROPPED = ("_class", "_output_shapes", "_lower_using_switch_merge")
_MOST_FIXED_NODES = 32


class Snapshot:
    """A session's graph. As in a session, an op stays as it was when first seen."""

    def __init__(self, graph: tf.Graph) -> None:
        self._graph = graph
        self._version = -1
        self._nodes: dict[str, tf.NodeDef] = {}
        self.library: dict[str, Any] = {}
        self.versions = graph.graph_def_versions

    def update(self) -> None:
        if self._version == self._graph.version:
            return
        self._version = self._graph.version
        graph_def = self._graph.as_graph_def()
        for definition in graph_def.node:
            if definition.name not in self._nodes:
                self._nodes[definition.name] = _plain(definition)
        for name, function in library_of(graph_def).items():
            if name not in self.library:
                self.library[name] = copy.deepcopy(function)

    def clear(self) -> None:
        self._nodes.clear()
        self.library.clear()

    def for_run(
        self,
        feeds: Collection[str],
        fetches: Sequence[str],
        targets: Sequence[str],
        config: tf.ConfigProto,
        label: str,
    ) -> tf.GraphDef:
        """With a Placeholder for each feed that is used, and a `_Retval` for each fetch."""
        fed = {nodes.split(tensor): self.fed_as(tensor) for tensor in feeds}
        fetched = [fed.get(nodes.split(tensor), tensor) for tensor in fetches]
        roots = [*map(node_of, fetched), *targets]
        graph_def = self._pruned(roots, fed)
        if not config.graph_options.rewrite_options.disable_meta_optimizer:
            graph_def = _without_unused(sessions.optimized(graph_def, roots, config, label), roots)
        for index, (tensor, source) in enumerate(zip(fetches, fetched)):
            fetch = graph_def.node.add(name=fetched_as(tensor, index), op=nodes.FETCH)
            fetch.input.append(source)
            fetch.attr["T"].type = self._dtype(*nodes.split(tensor))
            fetch.attr["index"].i = index
        return graph_def

    def fed_as(self, tensor: str) -> str:
        name, port = nodes.split(tensor)
        return name if self._nodes[name].op in _PLACEHOLDERS else f"{name}/_arg_{port}"

    def fixed_inputs(self, name: str, feeds: Collection[str]) -> list[tf.NodeDef] | None:
        """The op and all before it, if those are a few ops that give the same in every run."""
        fed = set(map(node_of, feeds))
        found: dict[str, tf.NodeDef] = {}
        pending = [name] if name in self._nodes else []
        while pending and len(found) <= _MOST_FIXED_NODES:
            definition = self._nodes[pending.pop()]
            if definition.name != name and (
                definition.name in fed
                or definition.op in (*_PLACEHOLDERS, *nodes.SWITCHES, *nodes.ENTERS)
                or nodes.signature_of(definition.op, self.library).is_stateful
            ):
                return None
            if definition.name not in found:
                found[definition.name] = definition
                pending += map(node_of, definition.input)
        return list(found.values()) if found and not pending else None

    def _pruned(self, roots: Sequence[str], fed: dict[tuple[str, int], str]) -> tf.GraphDef:
        graph_def = tf.GraphDef(versions=self.versions)
        placeholders = {name: tensor for tensor, name in fed.items()}

        def before(name: str) -> list[str]:
            inputs = () if name in placeholders else self._nodes[name].input
            return [fed.get(source, source[0]) for source in map(nodes.split, inputs)]

        needed = reach(roots, before).keys()
        for name in sorted(needed & placeholders.keys()):
            placeholder = graph_def.node.add(name=name, op="Placeholder", device=sessions.HOST)
            placeholder.attr["dtype"].type = self._dtype(*placeholders[name])
            placeholder.attr["shape"].shape.unknown_rank = True
        for name, definition in self._nodes.items():
            if name in needed and name not in placeholders:
                kept = graph_def.node.add()
                kept.CopyFrom(definition)
                kept.input[:] = [fed.get(nodes.split(each), each) for each in definition.input]
        graph_def.library.function.extend(nodes.called_from(graph_def.node, self.library))
        return graph_def

    def _dtype(self, name: str, port: int) -> int:
        return self._graph.get_tensor_by_name(f"{name}:{port}").dtype.base_dtype.as_datatype_enum


def fetched_as(tensor: str, index: int) -> str:
    name, port = nodes.split(tensor)
    return f"_retval_{name}_{port}_{index}"


def _plain(definition: tf.NodeDef) -> tf.NodeDef:
    plain = copy.deepcopy(definition)
    plain.device = sessions.HOST
    for name in _DROPPED:
        if name in plain.attr:
            del plain.attr[name]
    return plain


def _without_unused(graph_def: tf.GraphDef, roots: Sequence[str]) -> tf.GraphDef:
    inputs = {definition.name: definition.input for definition in graph_def.node}
    needed = reach(roots, lambda name: map(node_of, inputs[name]))
    used = [definition for definition in graph_def.node if definition.name in needed]
    return tf.GraphDef(node=used, library=graph_def.library, versions=graph_def.versions)
