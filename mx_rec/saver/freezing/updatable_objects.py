"""Makes an object-based SavedModel updatable for `tf.saved_model.load`, which runs its functions."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

from mx_rec.compat import saved_models, tf
from mx_rec.saver.freezing import snapshots, updatable
from mx_rec.saver.freezing.body import Body, portable_node
from mx_rec.saver.freezing.levels import Level
from mx_rec.saver.freezing.snapshots import Dense, Snapshots, UpdatableLayout
from mx_rec.saver.freezing.updatable import Signature
from mx_rec.saver.freezing.values import Library, Value


class UpdatableObjects:
    """Make it before the lookups are replaced, and `finish` it after."""

    def __init__(
        self,
        proto: tf.MetaGraphDef,
        functions: Mapping[str, Body],
        layout: UpdatableLayout,
        tensors: Mapping[int, tuple[str, str]],
        served: set[str],
    ) -> None:
        """`tensors` has the saved name and the full name of each object that is a dense variable.

        Signatures call the functions `served`.
        """
        self._proto, self._objects = proto, proto.object_graph_def
        self._functions, self._layout = functions, layout
        self._values = {number: self._value_of(number, key) for number, (key, _) in tensors.items()}
        shown = {key: full_name or key for key, full_name in tensors.values()}
        library, read = Library(proto.graph_def, layout.scope), set()
        # A function that writes variables, as training does, goes on using the variables themselves.
        self.readers = []
        for name in sorted(self._objects.concrete_functions):
            uses = library.uses(functions[name], self._captures(name, self._values))
            if name in served:
                updatable.refuse_other_uses({shown[key]: op for key, op in uses.other.items()})
            if uses.read and not uses.other:
                read |= uses.read
                self.readers += [] if _is_compiled(functions[name]) else [name]
        self._values = {n: value for n, value in self._values.items() if value.name in read}

    def _value_of(self, number: int, key: str) -> Value:
        variable = self._objects.nodes[number].variable
        return Value(key, tf.as_dtype(variable.dtype), updatable.shape_of(variable.shape))

    def _captures(self, name: str, wanted: Mapping[int, Any]) -> dict[str, Any]:
        """By argument, what `wanted` has for the objects that a function captures."""
        function = self._functions[name].function
        assert function is not None
        bound = self._objects.concrete_functions[name].bound_inputs
        pairs = zip(reversed(function.signature.input_arg), reversed(bound))
        return {argument.name: wanted[number] for argument, number in pairs if number in wanted}

    def finish(
        self, top: Body, numbers: Mapping[str, int], prefix: str, seeded: Iterable[str]
    ) -> None:
        """`numbers` has the object of the snapshot's variable, and of each table's saved parts."""
        layout = self._layout
        dense = [Dense(value, value.name, "") for value in self._values.values()]
        of = updatable.snapshots_for(layout, dense, prefix, seeded)
        library, state = Library(self._proto.graph_def, layout.scope), numbers[layout.state.name]
        for name in sorted(self._objects.concrete_functions):
            body = self._functions[name]
            handles = self._captures(name, self._values) if name in self.readers else {}
            for argument in self._captures(name, {state: None}):
                updatable.read_snapshot(library, body, of, argument, handles, set(body.nodes))
        updatable.add_to_session_graph(self._proto, top, of)

        (listed,) = (c.node_id for c in self._objects.nodes[0].children if _is_signatures(c))
        for signature in updatable.signatures_of(of):
            self._add_signature(listed, signature, [*self._values, state])
        parts = [numbers[part.name] for name in layout.sizes for part in layout.saved_parts(name)]
        self._add_starter(of, [*parts, *self._values, state])

    def _add_starter(self, of: Snapshots, bound: Sequence[int]) -> None:
        """The loader initializes each resource once it has restored the variables."""

        def start(state: tf.Tensor, _: Any, handles: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
            return {"started": _start(of, state, handles)}

        starter = self._add_object(0, f"_{self._layout.scope}_starter")
        self._objects.nodes[starter].resource.SetInParent()
        self._add_signature(starter, Signature("_initialize", {}, start), bound, is_dict=False)

        # To save the model again, TensorFlow asks each resource for a tensor that stands for it.
        body = self._add_function(starter, "_create_resource", {}, [])
        with tf.Graph().as_default():
            zero = body.add(portable_node(tf.constant(0).op))
        result = body.reference(zero.name), tf.TensorSpec([], tf.int32)
        self._set_results(body, {"nothing": result}, is_dict=False)

    def _add_signature(
        self, parent: int, signature: Signature, bound: Sequence[int], is_dict: bool = True
    ) -> None:
        """It captures the objects `bound`, of which the snapshot's variable is the last."""
        body = self._add_function(parent, signature.key, signature.inputs, bound)
        *handles, state = map(_handle_name, bound)
        inputs = {name: name for name in signature.inputs}
        self._set_results(body, signature.splice(body, inputs, state, handles), is_dict)

    def _add_object(self, parent: int, name: str) -> int:
        nodes = self._objects.nodes
        nodes[parent].children.add(node_id=len(nodes), local_name=name)
        nodes.add()
        return len(nodes) - 1

    def _add_function(
        self, parent: int, key: str, inputs: Mapping[str, tf.TensorSpec], bound: Sequence[int]
    ) -> Body:
        """It has no ops or results yet."""
        function = self._proto.graph_def.library.function.add()
        declared = function.signature
        declared.name, declared.is_stateful = f"{self._layout.scope}_{key}", True
        given = {n: tf.TensorSpec(spec.shape, spec.dtype, n) for n, spec in sorted(inputs.items())}
        handles = {_handle_name(number): tf.TensorSpec([], tf.resource) for number in bound}
        for name, spec in {**given, **handles}.items():
            declared.input_arg.add(name=name, type=spec.dtype.as_datatype_enum)
            function.attr["_input_shapes"].list.shape.add().CopyFrom(spec.shape.as_proto())
        concrete = self._objects.concrete_functions[declared.name]
        concrete.bound_inputs.extend(bound)
        concrete.canonicalized_input_signature.CopyFrom(saved_models.structure_proto(((), given)))
        bare = self._objects.nodes[self._add_object(parent, key)].bare_concrete_function
        bare.concrete_function_name = declared.name
        bare.argument_keywords.extend(given)
        return Body(function, self._layout.scope)

    def _set_results(
        self, body: Body, results: Mapping[str, tuple[str, tf.TensorSpec]], is_dict: bool
    ) -> None:
        function = body.function
        assert function is not None
        for name, (reference, spec) in results.items():
            function.signature.output_arg.add(name=name, type=spec.dtype.as_datatype_enum)
            function.ret[name] = reference
        specs = {name: spec for name, (_, spec) in results.items()}
        structure = saved_models.structure_proto(specs if is_dict else next(iter(specs.values())))
        self._objects.concrete_functions[function.signature.name].output_signature.CopyFrom(
            structure
        )


def _handle_name(number: int) -> str:
    return f"handle_{number}"


def _is_signatures(child: Any) -> bool:
    return bool(child.local_name == "signatures")


def _is_compiled(body: Body) -> bool:
    """XLA cannot open a snapshot. Such a function gets values from the one that calls it."""
    attributes = body.function.attr if body.function else {}
    return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b


def _start(of: Snapshots, state: tf.Tensor, handles: Sequence[tf.Tensor]) -> tf.Tensor:
    """Moves the tables' saved parts into the first snapshot. A model that was saved again has one."""
    layout = of.layout
    parts = [part for name in layout.sizes for part in layout.saved_parts(name)]
    dtypes = [*(part.dtype for part in parts), *(one.value.dtype for one in of.dense)]
    values = [tf.raw_ops.ReadVariableOp(resource=h, dtype=t) for h, t in zip(handles, dtypes)]
    tables = {name: Level(*values[3 * i : 3 * i + 3]) for i, name in enumerate(layout.sizes)}
    empty = [tensor for name in layout.sizes for tensor in layout.empty_level(name)]

    def fill(is_new: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([tf.identity(is_new)]):
            first = of.first(tables, values[len(parts) :])
            done = [tf.raw_ops.AssignVariableOp(resource=state, value=first)]
        with tf.control_dependencies(done):
            done += [
                tf.raw_ops.AssignVariableOp(resource=h, value=v) for h, v in zip(handles, empty)
            ]
        with tf.control_dependencies(done):
            return tf.identity(is_new)

    is_new = ~tf.raw_ops.VarIsInitializedOp(resource=state)
    return snapshots.either(is_new, fill, is_new, is_new)
