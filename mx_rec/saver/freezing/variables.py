"""A frozen meta graph's variables, and what its Saver restores."""

from __future__ import annotations

from typing import Mapping

from mx_rec.compat import tf
from mx_rec.compat.devices import HOST
from mx_rec.compat.graph_defs import node_of
from mx_rec.compat.saved_models import VariableDef
from mx_rec.saver.freezing import stock
from mx_rec.saver.freezing.body import Body, data_inputs, portable_node

_CANNOT_SAVE = "A frozen model's own Saver only restores. To save its variables, build a new Saver."


def add(meta_graph: tf.MetaGraphDef, top: Body, layout: stock.Layout) -> None:
    """The layout's variables. The Saver restores those that the variables files hold."""
    saver, scope = meta_graph.saver_def, layout.scope
    listed = meta_graph.collection_def[tf.GraphKeys.GLOBAL_VARIABLES]
    saved = {part.name for table in layout.sizes for part in layout.saved_parts(table)}
    with tf.Graph().as_default() as scratch, tf.device(HOST):
        prefix = tf.placeholder_with_default("model", [], name=f"{scope}/prefix")
        restores = []
        for part in layout.variables():
            variable = _variable(*part)
            listed.bytes_list.value.append(variable.to_proto().SerializeToString())
            if part.name in saved:
                with tf.name_scope(f"{part.name}/restore/"):
                    value = restored(prefix, part.name, part.dtype)
                    restores.append(
                        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
                    )
        with tf.name_scope(f"{scope}/"):
            with tf.control_dependencies(restores):
                restore = tf.no_op(name="restore")
            with tf.control_dependencies([tf.raw_ops.Assert(condition=False, data=[_CANNOT_SAVE])]):
                save = tf.identity(prefix, name="save")
    for op in scratch.get_operations():
        top.add(portable_node(op))

    if saver.restore_op_name:
        for node in map(top.nodes.__getitem__, top.ancestors([saver.restore_op_name])):
            # With init's restore_model_version, an op of ours chooses the prefix.
            if node.op == "RestoreV2" and top.nodes[node_of(node.input[0])].op == "ReduceJoin":
                node.input[0] = saver.filename_tensor_name
        top.rename_references({prefix.op.name: saver.filename_tensor_name})
        top.nodes[restore.name].input.append(f"^{node_of(saver.restore_op_name)}")
    else:
        saver.filename_tensor_name, saver.version = prefix.name, tf.train.SaverDef.V2
    saver.restore_op_name, saver.save_tensor_name = restore.name, save.name


def restored(prefix: tf.Tensor, name: str, dtype: tf.DType, part: str = "") -> tf.Tensor:
    (value,) = tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=[name], shape_and_slices=[part], dtypes=[dtype]
    )
    return value


def _variable(name: str, dtype: tf.DType, shape: list[int | None]) -> tf.Variable:
    def zeros() -> tf.Tensor:
        if dtype == tf.variant:
            return tf.raw_ops.OptionalNone()
        return tf.fill(tf.constant(shape, tf.int64), tf.zeros([], dtype))

    return tf.Variable(zeros, trainable=False, name=name, use_resource=True)


def prune_restore(
    saver: tf.train.SaverDef, top: Body, needed: set[str], blamed: Mapping[str, str]
) -> set[str]:
    """The assignments that a restore makes for a table's sake. `needed` is what signatures need."""
    unused = set()
    for name in sorted(top.ancestors([saver.restore_op_name])):
        if top.nodes[name].op not in ("Assign", "AssignVariableOp"):
            continue
        variable, value = map(node_of, data_inputs(top.nodes[name]))
        if variable not in needed and top.nodes[value].op == "Const":
            unused.add(name)
        elif variable in needed and name in blamed and variable not in blamed:
            raise ValueError(
                f"A signature reads the variable '{variable}', which is restored by {blamed[name]}. "
                "Leave it out of the exported outputs."
            )
    return unused


def keep_needed(collection: tf.CollectionDef, top: Body, needed: set[str]) -> list[str]:
    """Drops the other variables from `collection`. Gives the nodes that its entries name."""
    kept = []
    named: list[str] = []
    for entry in collection.bytes_list.value:
        variable = VariableDef.FromString(entry)
        fields = ("variable_name", "initializer_name", "snapshot_name", "initial_value_name")
        nodes = {node_of(getattr(variable, field)) for field in fields} - {""}
        if node_of(variable.variable_name) in needed and top.nodes.keys() >= nodes:
            kept.append(entry)
            named += nodes
    collection.bytes_list.value[:] = kept
    return named
