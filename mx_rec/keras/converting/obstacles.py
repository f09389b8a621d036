"""Why a layer cannot become a table with the same numbers. Each reason follows the word "it"."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from mx_rec.compat import keras_copies, keras_models, keras_optimizers, tf
from mx_rec.compat.keras import IS_KERAS_3, keras
from mx_rec.keras import rules

_HARMLESS_METHODS = {"__init__", "get_config", "from_config"}
_PLAIN = ("Zeros", "Ones", "Constant", "RandomUniform", "RandomNormal", "TruncatedNormal")
_COMPILE_LATER = "Convert the model before it is compiled, and compile it with for_tables"
_TRUNCATED_DEVIATION = 0.87962566103423978  # Of a standard normal that is cut at two deviations.


class Stays(Exception):
    pass


def check_layer(layer: Any, contents: keras_copies.Contents, reader: str | None) -> None:
    for kind in type(layer).__mro__[: type(layer).__mro__.index(keras.layers.Embedding)]:
        members = {k for k, v in vars(kind).items() if callable(v) or isinstance(v, property)}
        own = sorted(members - _HARMLESS_METHODS, key=lambda name: (name != "call", name))
        if own:
            raise Stays(f"is a {type(layer).__name__}, which has its own {own[0]}")
    if getattr(layer.call, "__func__", None) is not type(layer).call:
        raise Stays("has been given its own call")
    for option in ("sparse", "lora_rank", "quantization_mode"):
        if getattr(layer, option, None):
            raise Stays(f"has {option}, which a table has not")
    if layer.variable_dtype != "float32":
        raise Stays(f"holds {layer.variable_dtype}, and a table holds float32")
    matrix = keras_models.matrix_of(layer)
    if any(weight is not matrix for weight in layer.weights):
        raise Stays("has other weights than its matrix")
    regularizer = getattr(matrix, "regularizer", layer.embeddings_regularizer)
    if not _is_zero(regularizer) or keras_models.has_own_losses(layer):
        raise Stays(
            "has a regularizer, which moves every row in each step. Set its factor to 0. An "
            "activity_regularizer acts on the rows of each batch, and is kept"
        )
    if getattr(matrix, "constraint", layer.embeddings_constraint) is not None:
        raise Stays("has a constraint, which acts on every row in each step")
    if reader is not None:
        raise Stays(f"has a matrix that {reader} reads")
    for held in [] if matrix is None else [matrix, *([matrix.value] if IS_KERAS_3 else [])]:
        for holder in contents.holders(held):
            if (
                holder is not layer
                and holder is not matrix
                and not keras_copies.is_optimizer(holder)
            ):
                raise Stays(f"shares its matrix with '{holder.name}'")


def _is_zero(regularizer: Any) -> bool:
    stock = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)
    if type(regularizer) in stock:
        return not any(regularizer.get_config().values())
    return regularizer is None


def check_optimizer(optimizer: Any, matrix: Any, lazy_adam: bool) -> list[str]:
    """Gives notes on what differs all the same."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise Stays(f"is trained by a legacy {name}. Compile with one of keras.optimizers")
    try:
        rules.algorithm_of(optimizer)
    except ValueError as error:
        what = str(error).partition(" cannot ")[0]
        raise Stays(
            f"is trained by {what}, which no table has. {_COMPILE_LATER}(optimizer, tables=...)"
        ) from None
    if optimizer.use_ema:
        raise Stays(f"is trained by {name} with use_ema, and a table keeps no moving average")
    for option in ("clipnorm", "clipvalue", "global_clipnorm"):
        if getattr(optimizer, option, None):
            raise Stays(
                f"is trained with {option}, and a table's gradient is summed by id before it is "
                f"clipped, where Keras clips first. {_COMPILE_LATER}"
            )
    steps = getattr(optimizer, "gradient_accumulation_steps", None)
    if steps and int(keras_optimizers.steps_applied(optimizer)) % steps:
        raise Stays("has a gradient that is partly accumulated. Convert it after an update")
    notes = []
    is_dense = rules.moves_every_row(optimizer)
    if is_dense or decays(optimizer, matrix):
        what = name if is_dense else f"{name} with weight_decay"
        if not lazy_adam:
            raise Stays(
                f"is trained by {what}, which moves every row in each step. Pass lazy_adam=True to "
                "move only the rows of each batch"
            )
        notes.append(f"{what} now moves only the rows of each batch.")
    if IS_KERAS_3 and not isinstance(optimizer, (keras.optimizers.SGD, keras_optimizers.Portable)):
        notes.append("The gradients of an id that repeats in a batch are now summed first.")
    return notes


def decays(optimizer: Any, matrix: Any) -> bool:
    if matrix is None:
        return bool(optimizer.weight_decay)
    return keras_optimizers.decays(optimizer, matrix)


def given_rows(layer: Any) -> Any:
    """Its matrix, or the array that it will start from, or None."""
    for rows in (keras_models.matrix_of(layer), keras_models.initial_weights(layer)):
        if rows is not None:
            return rows
    start = layer.embeddings_initializer
    if type(start) is keras.initializers.Constant and np.size(start.value) > layer.output_dim:
        return np.reshape(start.value, [layer.input_dim, layer.output_dim])
    return None


def row_initializer(layer: Any) -> Any:
    """One that gives single rows the distribution that they have in the matrix, or None."""
    start, stock = layer.embeddings_initializer, keras.initializers
    if type(start) is stock.Constant:
        return start if np.size(start.value) in (1, layer.output_dim) else None
    library = type(start).__module__.split(".")[0]
    if library not in ("keras", "tf_keras", "tensorflow"):
        return None
    if type(start).__name__ in _PLAIN:
        return start
    if not isinstance(start, (stock.VarianceScaling, tf.variance_scaling_initializer)):
        return None
    deviation = math.sqrt(start.scale / _fan(start.mode, (layer.input_dim, layer.output_dim)))
    if start.distribution == "uniform":
        return stock.RandomUniform(-math.sqrt(3) * deviation, math.sqrt(3) * deviation, start.seed)
    if start.distribution == "untruncated_normal":
        return stock.RandomNormal(0.0, deviation, start.seed)
    return stock.TruncatedNormal(0.0, deviation / _TRUNCATED_DEVIATION, start.seed)


def _fan(mode: str, shape: Sequence[int]) -> float:
    return {"fan_in": shape[0], "fan_out": shape[1]}.get(mode, sum(shape) / 2)
