"""Makes a frozen meta graph updatable: it reads a snapshot, and gets the signatures that replace it."""

from __future__ import annotations

from typing import Any, Callable, Container, Iterable, Mapping, NamedTuple, Sequence

from mx_rec.compat import tf
from mx_rec.compat.devices import HOST
from mx_rec.compat.graph_defs import node_of
from mx_rec.saver import bundle
from mx_rec.saver.freezing import snapshots, variables
from mx_rec.saver.freezing.body import Body, data_inputs
from mx_rec.saver.freezing.levels import Level
from mx_rec.saver.freezing.snapshots import Dense, SavedTensor, Snapshots, UpdatableLayout
from mx_rec.saver.freezing.values import Library, Value
from mx_rec.saver.layouts import versions

_REMEDY = "Leave that out of the export, or freeze it without --updatable."
_REF_VARIABLES = ("Variable", "VariableV2")


class Signature(NamedTuple):
    """`build` takes the snapshot's handle, the inputs, and the dense variables' handles or none."""

    key: str
    inputs: Mapping[str, tf.TensorSpec]
    build: Callable[[tf.Tensor, Mapping[str, tf.Tensor], Sequence[tf.Tensor]], dict[str, tf.Tensor]]

    def splice(
        self, body: Body, inputs: Mapping[str, str], state: str, dense: Sequence[str] = ()
    ) -> dict[str, tuple[str, tf.TensorSpec]]:
        """Gives each output's reference and type, in the order of their names."""
        names, specs = sorted(inputs), {}

        def build(*tensors: tf.Tensor) -> list[tf.Tensor]:
            outputs = self.build(tensors[-1], dict(zip(names, tensors)), tensors[len(names) : -1])
            for name, output in sorted(outputs.items()):
                specs[name] = tf.TensorSpec(output.shape, output.dtype, name)
            return [outputs[name] for name in specs]

        given = [(inputs[name], self.inputs[name].dtype) for name in names]
        handles = [(handle, tf.resource) for handle in (*dense, state)]
        references = body.splice(self.key, build, given + handles)
        return {name: (reference, specs[name]) for name, reference in zip(specs, references)}


def signatures_of(of: Snapshots) -> list[Signature]:
    return [
        Signature(versions.DESCRIBE, {}, lambda state, *_: of.describe(state)),
        Signature(versions.UPDATE, of.inputs(), of.update),
    ]


def snapshots_for(
    layout: UpdatableLayout, dense: Sequence[Dense], prefix: str, seeded: Iterable[str]
) -> Snapshots:
    """`prefix` is that of the export's variables."""
    saved, tensors = bundle.DenseVariables(prefix), {}
    full_names = saved.full_names()
    for name in sorted({one.tensor for one in dense}):
        value = saved.read(name) if name in saved.names else None
        if value is None or value.dtype.kind not in versions.NUMBERS:
            raise ValueError(
                f"The model reads the variable '{full_names.get(name) or name}', and changes carry "
                f"only variables of NumPy's types of number. {_REMEDY}"
            )
        dtype, version = tf.as_dtype(value.dtype), versions.of_array(value)
        tensors[name] = SavedTensor(full_names.get(name, name), dtype, value.shape, version)
    return Snapshots(layout, dense, tensors, list(seeded))


def refuse_other_uses(uses: Mapping[str, str]) -> None:
    for name, user in sorted(uses.items()):
        raise ValueError(
            f"A signature gives the variable '{name}' to {user}, and an updatable model can only "
            f"read its variables. {_REMEDY}"
        )


def refuse_hash_tables(nodes: Iterable[tf.NodeDef]) -> None:
    for node in nodes:
        if "Mutable" in node.op and "HashTable" in node.op:
            raise ValueError(
                f"A signature reads the {node.op} '{node.name}', which changes do not carry. "
                f"{_REMEDY}"
            )


def read_snapshot(
    library: Library,
    body: Body,
    of: Snapshots,
    state: str,
    handles: Mapping[str, Value],
    within: Container[str],
) -> dict[str, str]:
    """The nodes `within` take `state`'s value, read once, and from that the values of `handles`.

    Gives a reference to each dense variable's value.
    """

    def build(handle: tf.Tensor) -> list[tf.Tensor]:
        snapshot = snapshots.read(handle)
        return [snapshot, *of.dense_of(snapshot)]

    snapshot, *dense = body.splice("snapshot", build, [(state, tf.resource)])
    by_name = {one.value.name: reference for one, reference in zip(of.dense, dense)}
    references = {state: snapshot, **{h: by_name[value.name] for h, value in handles.items()}}
    library.replace(body, {state: Value("", tf.variant, ()), **handles}, references, within)
    return by_name


def add_to_session_graph(proto: tf.MetaGraphDef, top: Body, of: Snapshots) -> None:
    """The ops that restore the first snapshot, and the signatures."""
    layout, saver = of.layout, proto.saver_def

    def restore(prefix: tf.Tensor, state: tf.Tensor) -> list[tf.Tensor]:
        tables = {
            name: Level(*(variables.restored(prefix, *p[:2]) for p in layout.saved_parts(name)))
            for name in layout.sizes
        }
        dense = [variables.restored(prefix, d.tensor, d.value.dtype, d.part) for d in of.dense]
        assign = tf.raw_ops.AssignVariableOp(resource=state, value=of.first(tables, dense))
        with tf.control_dependencies([assign]):
            return [tf.identity(prefix)]

    inputs = [(saver.filename_tensor_name, tf.string), (layout.state.name, tf.resource)]
    (restored,) = top.splice("restore", restore, inputs)
    top.nodes[saver.restore_op_name].input.append(f"^{restored}")

    for signature in signatures_of(of):
        if signature.key in proto.signature_def:
            raise ValueError(f"The export has a signature named '{signature.key}'. Rename it.")
        described, given = proto.signature_def[signature.key], {}
        described.method_name = tf.saved_model.PREDICT_METHOD_NAME
        for name, spec in signature.inputs.items():
            node = tf.NodeDef(name=f"{layout.scope}/inputs/{name}", op="Placeholder", device=HOST)
            node.attr["dtype"].type = spec.dtype.as_datatype_enum
            node.attr["shape"].shape.CopyFrom(spec.shape.as_proto())
            given[name] = top.add(node).name
            _describe(described.inputs[name], node.name, spec)
        for name, output in signature.splice(top, given, layout.state.name).items():
            _describe(described.outputs[name], *output)


def _describe(info: Any, reference: str, spec: tf.TensorSpec) -> None:
    info.name = reference if ":" in reference else f"{reference}:0"
    info.dtype = spec.dtype.as_datatype_enum
    info.tensor_shape.CopyFrom(spec.shape.as_proto())


def convert_graph(
    proto: tf.MetaGraphDef,
    top: Body,
    layout: UpdatableLayout,
    prefix: str,
    seeded: Iterable[str],
    served: set[str],
    loaded: set[str],
) -> dict[str, Body]:
    """For graph mode. Requests run the nodes `served`, and loading runs `loaded` after the restore.

    Gives the functions that it adds.
    """
    restoring = top.ancestors([proto.saver_def.restore_op_name])
    found = {
        node.name: _value_of(node)
        for node in top
        if node.op in ("VarHandleOp", *_REF_VARIABLES) and node.name in restoring
    }
    for name in sorted(loaded.intersection(found)):
        raise ValueError(
            f"The main op uses the variable '{name}', and would not run again after an update. "
            f"{_REMEDY}"
        )
    refs = {n for n in served.intersection(found) if top.nodes[n].op in _REF_VARIABLES}
    library = Library(proto.graph_def, layout.scope)
    uses = library.uses(top, {name: found[name] for name in found.keys() - refs}, served)
    refuse_other_uses({**uses.other, **_ref_writers(proto, top, refs, served)})
    sources = _saved_tensors(top, restoring)
    for name in sorted((uses.read | refs) - sources.keys()):
        raise ValueError(f"The variable '{name}' is not restored as a Saver does it. {_REMEDY}")
    dense = [Dense(found[name], *sources[name]) for name in sorted(uses.read | refs)]
    of = snapshots_for(layout, dense, prefix, seeded)

    handles = {name: found[name] for name in uses.read}
    values = read_snapshot(library, top, of, layout.state.name, handles, served)
    renamed = {form: values[name] for name in refs for form in (name, f"{name}:0")}
    for node in map(top.nodes.__getitem__, served):
        node.input[:] = [renamed.get(reference, reference) for reference in node.input]
    for signature in proto.signature_def.values():
        for info in signature.outputs.values():
            if info.name in renamed:
                info.name = renamed[info.name]
    add_to_session_graph(proto, top, of)
    return library.added


def shape_of(proto: Any) -> tuple[int | None, ...] | None:
    shape = tf.TensorShape(proto)
    return None if shape.ndims is None else tuple(shape.as_list())


def _value_of(node: tf.NodeDef) -> Value:
    return Value(
        node.name, tf.as_dtype(node.attr["dtype"].type), shape_of(node.attr["shape"].shape)
    )


def _ref_writers(
    proto: tf.MetaGraphDef, top: Body, refs: set[str], served: set[str]
) -> dict[str, str]:
    declared = proto.meta_info_def.stripped_op_list.op
    ops = {op.name for op in declared if any(argument.is_ref for argument in op.input_arg)}
    return {
        name: f"the {node.op} op '{node.name}'"
        for node in map(top.nodes.__getitem__, sorted(served))
        if node.op in ops
        for name in refs.intersection(map(node_of, data_inputs(node)))
    }


def _saved_tensors(top: Body, restoring: set[str]) -> dict[str, tuple[str, str]]:
    """For each variable, the name of the tensor that it is restored from, and the part of that."""
    sources = {}
    for node in map(top.nodes.__getitem__, restoring):
        if node.op not in ("Assign", "AssignVariableOp"):
            continue
        variable, value = data_inputs(node)
        while top.nodes[node_of(value)].op == "Identity":
            value = top.nodes[node_of(value)].input[0]
        restore, index = top.nodes[node_of(value)], int(value.partition(":")[2] or 0)
        listed = [top.nodes[node_of(reference)] for reference in data_inputs(restore)[1:]]
        if restore.op == "RestoreV2" and all(one.op == "Const" for one in listed):
            name, part = (tf.make_ndarray(one.attr["value"].tensor)[index] for one in listed)
            sources[node_of(variable)] = name.decode(), part.decode()
    return sources
