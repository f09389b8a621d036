"""Freezes the meta graph of an object-based SavedModel, as Keras and `tf.saved_model.save` write.

Its objects and functions stay. Each table gives way to three variables under the root, which every
function that reads a table then captures.
"""

from __future__ import annotations

import tempfile
from typing import Any, Iterable, Mapping

import numpy as np

from mx_rec.compat import tf, walks
from mx_rec.compat.graph_defs import functions_used, library_of, node_of
from mx_rec.compat.saved_models import StringValue, TrackableObjectGraph
from mx_rec.config.names import unused
from mx_rec.embedding import checkpoint, exports
from mx_rec.saver import bundle
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.saver.freezing import (
    control_flow,
    foreign,
    initial_rows,
    lookups,
    stock,
    strings,
    table_ops,
    updatable,
    variables,
)
from mx_rec.saver.freezing.body import Body, keep_only
from mx_rec.saver.freezing.rows import VariablesWriter
from mx_rec.saver.freezing.search import Searches, strings_of
from mx_rec.saver.freezing.snapshots import UpdatableLayout
from mx_rec.saver.freezing.updatable_objects import UpdatableObjects

_INIT = "__saved_model_init_op"
_VALUE = "VARIABLE_VALUE"
_SUFFIX = f"/.ATTRIBUTES/{_VALUE}"


def has_tables(proto: tf.MetaGraphDef) -> bool:
    return any(map(_is_table, proto.object_graph_def.nodes))


def _is_table(node: Any) -> bool:
    return getattr(node, "registered_name", "") == exports.REGISTERED_NAME


class ObjectGraph:
    suffix = _SUFFIX  # Of the names of saved tensors.

    def __init__(self, proto: tf.MetaGraphDef, scope: str, prefix: str) -> None:
        self._proto, self._scope, self._prefix = proto, scope, prefix
        self._top = Body(proto.graph_def, scope)
        self._functions = {name: Body(f, scope) for name, f in library_of(proto.graph_def).items()}
        # The variables files number the objects as the model does.
        stored = bundle.DenseVariables(prefix).read(bundle.OBJECTS).item()
        self._stored = TrackableObjectGraph.FromString(stored)
        self._blanks: dict[str, np.ndarray] = {}
        self._names: dict[str, str] = {}  # By label. They are those that `open_checkpoint` gives.
        self._initial_rows: dict[str, initial_rows.InitialRows] = {}
        self.tables: dict[str, lookups.UsedTable] = {}
        self._find_tables(prefix)

    def _find_tables(self, prefix: str) -> None:
        saved = {t.manifest: name for name, t in open_checkpoint(prefix).tables.items()}
        manifests = checkpoint.manifests(prefix)
        nodes = ((body, node) for body in self._functions.values() for node in body)
        searched = {
            table_ops.label_of(body, node) for body, node in nodes if node.op == "MxRecTopK"
        }
        for node, stored in zip(self._proto.object_graph_def.nodes, self._stored.nodes):
            if not _is_table(node):
                continue
            table = exports.parse(StringValue.FromString(node.serialized_user_proto.value).value)
            if table.label in self._names:
                raise ValueError(
                    f"The model holds two copies of table '{table.name}', as it does when an export "
                    "is loaded twice and saved again. Freeze that export first, and load the result."
                )
            manifest = manifests.get(exports.entry_name(stored.registered_saver.object_name), b"")
            name = saved.get(manifest) or unused(table.name, [*saved.values(), *self.tables])
            self._names[table.label] = name
            self.tables[name] = lookups.UsedTable(name, table.dim, table.is_save)
            if table.label in searched and "keep_strings=1" in table.options.splitlines():
                self.tables[strings.name_for(name)] = strings_of(self.tables[name])
            initial = initial_rows.of_options(table.options)
            if initial is not None:
                self._initial_rows[name] = initial

    def take_seeds(self, seeds: Mapping[str, int | None]) -> None:
        for name, rows in self._initial_rows.items():
            self._initial_rows[name] = rows.seeded(seeds.get(name))

    def freeze(self, layout: stock.Layout) -> None:
        saver = self._proto.saver_def
        savers = self._called_by_nodes([saver.save_tensor_name, saver.restore_op_name])
        variables.add(self._proto, self._top, layout)
        objects = self._updatable(layout) if isinstance(layout, UpdatableLayout) else None
        self._retire_tables()
        numbers = self._add_objects(layout.variables())
        self._replace_lookups(numbers, layout, objects.readers if objects else [])
        self._check_signatures()
        foreign.clean_functions({name: self._functions[name] for name in savers})
        op_defs = self._proto.meta_info_def.stripped_op_list.op
        for body in self._functions.values():
            for node in filter(_is_ours, body):
                table_ops.replace_with_refusal(body, node)
        keep_only(op_defs, lambda op: not op.name.startswith("MxRec"))
        if objects is not None:
            # These are emptied once the snapshot has their values.
            parts = (part for table in layout.sizes for part in layout.saved_parts(table))
            numbers.update(self._add_objects(p._replace(shape=[None, *p.shape[1:]]) for p in parts))
            objects.finish(self._top, numbers, self._prefix, self._initial_rows)

    def _updatable(self, layout: UpdatableLayout) -> UpdatableObjects:
        signatures = self._proto.signature_def.items()
        outputs = [i.name for key, s in signatures if key != _INIT for i in s.outputs.values()]
        served = self._top.ancestors(map(node_of, outputs))
        updatable.refuse_hash_tables(self._top.nodes[name] for name in sorted(served))
        pairs = enumerate(zip(self._proto.object_graph_def.nodes, self._stored.nodes))
        tensors = {
            number: (attribute.checkpoint_key, attribute.full_name)
            for number, (node, stored) in pairs
            if node.HasField("variable") and not _is_table(node)
            for attribute in stored.attributes
        }
        called = {f for n in served for f in functions_used(self._top.nodes[n], self._functions)}
        return UpdatableObjects(self._proto, self._functions, layout, tensors, called)

    def copy_dense(self, prefix: str, writer: VariablesWriter) -> None:
        """The export's own tensors, with the new list of objects in the place of the old."""
        changed = {**self._blanks, bundle.OBJECTS: np.array(self._stored.SerializeToString(), "O")}
        with tempfile.TemporaryDirectory() as folder:
            bundle.copy(prefix, f"{folder}/dense", changed)
            writer.copy(f"{folder}/dense")

    def _retire_tables(self) -> None:
        """Functions still capture each one's handle, which becomes an ordinary variable."""
        for node, stored in zip(self._proto.object_graph_def.nodes, self._stored.nodes):
            if _is_table(node):
                key = stored.registered_saver.object_name + _SUFFIX
                self._blanks[key] = np.zeros((), np.int64)
                stored.attributes.add(name=_VALUE, checkpoint_key=key)
                stored.ClearField("registered_saver")
                for field in ("registered_name", "serialized_user_proto", "registered_saver"):
                    node.ClearField(field)

    def _add_objects(self, parts: Iterable[stock.Part]) -> dict[str, int]:
        """Gives the number of each tensor's variable."""
        nodes, stored = self._proto.object_graph_def.nodes, self._stored.nodes
        numbers: dict[str, int] = {}
        for key, dtype, shape in parts:
            name, attribute = key[: -len(_SUFFIX)], f"_{self._scope}_{len(nodes)}"
            numbers[key] = len(nodes)
            nodes[0].children.add(node_id=len(nodes), local_name=attribute)
            variable = nodes.add().variable
            variable.name, variable.dtype = name, dtype.as_datatype_enum
            variable.shape.CopyFrom(tf.TensorShape(shape).as_proto())
            stored[0].children.add(node_id=len(stored), local_name=attribute)
            attributes = stored.add().attributes
            if dtype != tf.variant:
                attributes.add(name=_VALUE, full_name=name, checkpoint_key=key)
        return numbers

    def _replace_lookups(
        self, numbers: Mapping[str, int], layout: stock.Layout, others: Iterable[str]
    ) -> None:
        """The functions `others` get the tables' variables too."""
        reads = [
            (name, node, self._names[table_ops.label_of(body, node)])
            for name, body in self._functions.items()
            for node in body
            if node.op in ("MxRecRead", "MxRecTopK")
        ]
        readers = [*others, *(name for name, _, _ in reads)]
        passed = control_flow.pass_into_functions(self._top, self._functions, readers, [*numbers])
        library = library_of(self._proto.graph_def)
        for name, concrete in self._proto.object_graph_def.concrete_functions.items():
            if any(a.name == passed[0] for a in library[name].signature.input_arg):
                concrete.bound_inputs.extend(numbers.values())
        argument_for = dict(zip(numbers, passed))
        searches = Searches(self._proto.graph_def, self._functions, layout)
        for name, node, table in reads:
            handles = [argument_for[key] for key in layout.handle_names(table)]
            if node.op == "MxRecTopK":
                keys = (
                    layout.handle_names(strings.name_for(table))
                    if layout.has_strings(table)
                    else []
                )
                of_strings = [argument_for[key] for key in keys]
                table_ops.replace_top_k(
                    self._functions[name], node, handles, searches, table, of_strings
                )
                continue
            initial = self._initial_rows.get(table)
            table_ops.replace_read(self._functions[name], node, handles, layout, table, initial)
        for body in self._functions.values():
            lookups.replace_arithmetic(body)
            for node in body:
                if node.op == "MxRecPrepare":
                    table_ops.replace_deduplication(body, node)
                elif node.op == "MxRecHookGradient":
                    table_ops.replace_gradient_hook(body, node)
                elif exports.ATTRIBUTE in node.attr:
                    table_ops.blank_handle(body, node)

    def _check_signatures(self) -> None:
        for key, signature in self._proto.signature_def.items():
            called = self._called_by_nodes(info.name for info in signature.outputs.values())
            for node in (
                n for name in sorted(called) for n in self._functions[name] if _is_ours(n)
            ):
                raise ValueError(
                    f"Signature '{key}' needs the {node.op} op '{node.name}', which a process without "
                    "mx_rec cannot run. Export signatures that call the model with training=False."
                )

    def _called_by_nodes(self, references: Iterable[str]) -> set[str]:
        def called_by(nodes: Iterable[tf.NodeDef]) -> list[str]:
            return [name for node in nodes for name in functions_used(node, self._functions)]

        first = called_by(self._top.nodes[n] for n in self._top.ancestors(map(node_of, references)))
        return set(walks.reach(first, lambda name: called_by(self._functions[name])))


def _is_ours(node: tf.NodeDef) -> bool:
    return bool(node.op.startswith("MxRec"))
