"""Labels on ops, and ways into control flow that is already built."""

from __future__ import annotations

import contextlib
from typing import Iterator

from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.ops import cond_v2, variables

from mx_rec.compat import graphs, tf

# On an Identity that a table's gradient passes on its way to an optimizer: the table's name.
GRADIENT_OF = "_mx_rec_gradient_of"

# On TensorFlow 2, a resource variable is no `tf.compat.v1.Variable`.
TENSOR_OR_VARIABLE = (tf.Tensor, variables.Variable)


def labelled(tensor: tf.Tensor, label: str, text: str) -> tf.Tensor:
    """An Identity of `tensor` with an attribute, which it keeps inside a function too."""
    result = tf.identity(tensor)
    graphs.set_text(result.op, label, text)
    return result


def label_of(op: tf.Operation, label: str) -> str | None:
    try:
        return op.get_attr(label).decode()
    except ValueError:
        return None


def branches_of(op: tf.Operation) -> list[tuple[bool, tf.Graph]]:
    """A function-style cond's bodies, by their condition. Their `inputs` are `op.inputs[1:]`."""
    if op.type not in ("If", "StatelessIf"):
        return []
    with op.graph.as_default():
        if not tf.VERSION.startswith("1."):
            return list(zip((True, False), cond_v2.get_func_graphs(op)))
        return [(True, _branch(op, "then_branch")), (False, _branch(op, "else_branch"))]


def _branch(op: tf.Operation, attribute: str) -> tf.Graph:
    """TensorFlow 1.15's own reader takes a handle's shape for its variable's, and then fails."""
    shapes = [None if t.dtype == tf.resource else t.shape for t in list(op.inputs)[1:]]
    definition = op.graph._get_function(op.get_attr(attribute).name).definition
    return function_def_to_graph(definition, shapes)


@contextlib.contextmanager
def beside(op: tf.Operation) -> Iterator[None]:
    """Builds ops that run only when `op` can: in its branch or loop, after all its inputs."""
    graph = op.graph
    with graphs.top_level(graph):
        graph._set_control_flow_context(op._get_control_flow_context())
        # TensorFlow leaves out a control input that one of the data inputs already has.
        with graph.control_dependencies([*op.control_inputs, *op.inputs]):
            yield
