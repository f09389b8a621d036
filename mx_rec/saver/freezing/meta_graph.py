"""Freezes one meta graph."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping

from mx_rec.compat import tf, walks
from mx_rec.compat.graph_defs import functions_used, library_of, node_of
from mx_rec.compat.saved_models import AssetFileDef
from mx_rec.log import logger
from mx_rec.saver.freezing import (
    control_flow,
    feeds,
    foreign,
    initial_rows,
    lookups,
    updatable,
    variables,
)
from mx_rec.saver.freezing.body import Body, keep_only
from mx_rec.saver.freezing.rows import VariablesWriter
from mx_rec.saver.freezing.search import Searches, searches_in
from mx_rec.saver.freezing.snapshots import UpdatableLayout
from mx_rec.saver.freezing.stock import Layout
from mx_rec.v1.model import node_tags

_INIT_SIGNATURE = "__saved_model_init_op"
_TRAIN_SIGNATURE = "__saved_model_train_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", tf.GraphKeys.TABLE_INITIALIZERS)
_ASSETS = "saved_model_assets"
# These describe how the graph was built or trained, in terms of nodes that may be gone.
_DROPPED_COLLECTIONS = (
    "saved_model_train_op",
    tf.GraphKeys.TRAIN_OP,
    tf.GraphKeys.COND_CONTEXT,
    tf.GraphKeys.WHILE_CONTEXT,
    tf.GraphKeys.SAVERS,
    tf.GraphKeys.QUEUE_RUNNERS,
)


class MetaGraph:
    suffix = ""  # Of the names of saved tensors.

    def __init__(self, proto: tf.MetaGraphDef, scope: str, prefix: str) -> None:
        self._proto, self._prefix = proto, prefix
        self._label = f"the graph tagged {', '.join(proto.meta_info_def.tags)}"
        self._top = Body(proto.graph_def, scope)
        self._functions = {name: Body(f, scope) for name, f in library_of(proto.graph_def).items()}
        if _TRAIN_SIGNATURE in proto.signature_def:
            logger.warning("A frozen model cannot train, so %s loses its train op.", self._label)
            del proto.signature_def[_TRAIN_SIGNATURE]
        if not set(proto.signature_def) - {_INIT_SIGNATURE}:
            raise ValueError(
                f"Freezing keeps what the signatures need, and {self._label} has none. Export it "
                "with a signature_def_map."
            )
        needed = self._top.ancestors(self._signature_nodes())
        called = self._functions_used(needed)
        self._groups = [(self._top, group) for group in lookups.groups_in(self._top, needed)]
        self._searches = [(self._top, search) for search in searches_in(self._top, needed)]
        for name, body in self._functions.items():
            if name in called:
                self._groups += [(body, group) for group in lookups.groups_in(body)]
                self._searches += [(body, search) for search in searches_in(body)]
        self._uses = [(body, group.table) for body, group in self._groups]
        self._uses += [(body, table) for body, search in self._searches for table in search.tables]
        self.tables = {table.name: table for _, table in self._uses}
        self._initial_rows = initial_rows.find([self._top, *self._functions.values()])

    def take_seeds(self, seeds: Mapping[str, int | None]) -> None:
        """Those that the tables were saved with."""
        for name, rows in self._initial_rows.items():
            self._initial_rows[name] = rows.seeded(seeds.get(name))

    def copy_dense(self, prefix: str, writer: VariablesWriter) -> None:
        writer.copy(prefix)

    def freeze(self, layout: Layout) -> None:
        variables.add(self._proto, self._top, layout)
        self._bind_lookups(layout)
        for body in (self._top, *self._functions.values()):
            lookups.replace_arithmetic(body)
            lookups.cut_gradient_tokens(body)
        foreign.blank_captures(self._top)
        foreign.leave_accelerator(self._top, self._functions.values())
        batches = feeds.detach(self._top, self._proto.signature_def.values())
        blamed = foreign.find(self._top, foreign.clean_functions(self._functions), batches)
        self._check_signatures(blamed)
        needed = self._top.ancestors(self._signature_nodes())
        unused = variables.prune_restore(self._proto.saver_def, self._top, needed, blamed)
        self._top.remove(unused.union(blamed))
        if isinstance(layout, UpdatableLayout):
            self._make_updatable(layout)
        self._prune()

    def _make_updatable(self, layout: UpdatableLayout) -> None:
        proto, top = self._proto, self._top
        nodes = {
            key: [node for _, _, node in _nodes_of(signature)]
            for key, signature in proto.signature_def.items()
        }
        loaded = top.ancestors([*nodes.pop(_INIT_SIGNATURE, []), *self._init_nodes()])
        served = top.ancestors(node for some in nodes.values() for node in some)
        updatable.refuse_hash_tables(top.nodes[name] for name in sorted(served))
        self._functions.update(
            updatable.convert_graph(
                proto, top, layout, self._prefix, self._initial_rows, served, loaded
            )
        )

    def _init_nodes(self) -> list[str]:
        collections = self._proto.collection_def
        keys = set(_INIT_COLLECTIONS).intersection(collections)
        return [name for key in keys for name in collections[key].node_list.value]

    def _bind_lookups(self, layout: Layout) -> None:
        names = {table: layout.handle_names(table) for table in self.tables}
        inner = [(body.function, table) for body, table in self._uses if body.function]
        passed = sorted({name for _, table in inner for name in names[table.name]})
        readers = [function.signature.name for function, _ in inner]
        arguments = control_flow.pass_into_functions(self._top, self._functions, readers, passed)
        argument_for = dict(zip(passed, arguments))

        def handles_at(body: Body, node: tf.NodeDef, table: str) -> list[str]:
            handles = [argument_for[name] if body.function else name for name in names[table]]
            return control_flow.in_frame_of(body, node, handles)

        searches = Searches(self._proto.graph_def, self._functions, layout)
        for body, search in self._searches:
            searches.bind(
                body, search, [handles_at(body, search.results, t.name) for t in search.tables]
            )
        for body, group in self._groups:
            handles = handles_at(body, group.rows, group.table.name)
            lookups.bind(body, group, handles, layout, self._initial_rows.get(group.table.name))

    def _check_signatures(self, blamed: Mapping[str, str]) -> None:
        for key, signature in self._proto.signature_def.items():
            for role, name, node in _nodes_of(signature):
                if node not in self._top.nodes:
                    raise ValueError(
                        f"Signature '{key}' names '{node}', which {self._label} lacks. The export is "
                        "damaged."
                    )
                if node in blamed:
                    raise ValueError(
                        f"The {role} '{name}' of signature '{key}' needs {blamed[node]}, which a "
                        "process without mx_rec cannot run. Export a graph that is fed by "
                        "placeholders, and reads its tables with sparse_lookup or top_k."
                    )

    def _signature_nodes(self) -> list[str]:
        signatures = self._proto.signature_def.values()
        return [node for signature in signatures for _, _, node in _nodes_of(signature)]

    def _prune(self) -> None:
        """Keeps what loading and the signatures need."""
        proto, top = self._proto, self._top
        for key in _DROPPED_COLLECTIONS:
            if key in proto.collection_def:
                del proto.collection_def[key]
        saver = proto.saver_def
        roots = [saver.filename_tensor_name, saver.save_tensor_name, saver.restore_op_name]
        roots += [*self._signature_nodes(), *(asset.tensor_info.name for asset in self._assets())]
        roots += self._init_nodes()
        needed = top.ancestors(roots)
        for key, collection in proto.collection_def.items():
            if _holds_variables(key, collection):
                roots += variables.keep_needed(collection, top, needed)
        top.remove(top.nodes.keys() - top.ancestors(roots))
        for key, collection in list(proto.collection_def.items()):
            kind = collection.WhichOneof("kind")
            if kind == "node_list":
                names = collection.node_list.value
                names[:] = [name for name in names if node_of(name) in top.nodes]
            if kind is None or not getattr(collection, kind).value:
                del proto.collection_def[key]
        self._prune_library()

    def _prune_library(self) -> None:
        proto, top = self._proto, self._top
        used, library = self._functions_used(top.nodes), proto.graph_def.library
        ops = set()
        for body in (top, *(self._functions[name] for name in used)):
            for node in body:
                ops.add(node.op)
                if node_tags.ATTRIBUTE in node.attr:
                    del node.attr[node_tags.ATTRIBUTE]
        keep_only(library.function, lambda function: function.signature.name in used)
        keep_only(library.gradient, lambda pair: {pair.function_name, pair.gradient_func} <= used)
        keep_only(proto.meta_info_def.stripped_op_list.op, lambda op: op.name in ops)

    def _assets(self) -> list[AssetFileDef]:
        collections = self._proto.collection_def
        packed = collections[_ASSETS].any_list.value if _ASSETS in collections else []
        return [*self._proto.asset_file_def, *(AssetFileDef.FromString(p.value) for p in packed)]

    def _functions_used(self, names: Iterable[str]) -> set[str]:
        def called_by(nodes: Iterable[tf.NodeDef]) -> list[str]:
            return [name for node in nodes for name in functions_used(node, self._functions)]

        first = called_by(self._top.nodes[name] for name in names)
        return set(walks.reach(first, lambda name: called_by(self._functions[name])))


def _nodes_of(signature: Any) -> Iterator[tuple[str, str, str]]:
    """Each node that it names, after the role and the name that it has there."""
    for role, infos in (("output", signature.outputs), ("input", signature.inputs)):
        for name, info in infos.items():
            yield from ((role, name, node_of(tensor)) for tensor in _tensors_of(info))


def _tensors_of(info: tf.TensorInfo) -> list[str]:
    encoding = info.WhichOneof("encoding")
    if encoding == "coo_sparse":
        return [name for _, name in info.coo_sparse.ListFields()]
    if encoding == "composite_tensor":
        return [name for part in info.composite_tensor.components for name in _tensors_of(part)]
    return [info.name]


def _holds_variables(key: str, collection: tf.CollectionDef) -> bool:
    is_of_variables = key.endswith("variables") or key == tf.GraphKeys.GLOBAL_STEP
    return is_of_variables and collection.WhichOneof("kind") == "bytes_list"
