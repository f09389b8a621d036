"""Reads a variable's initializer from its ops, without computing anything of the variable's size."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import numpy as np

from mx_rec.compat import tf
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.graph.converting.uses import Stays, Uses, behind, described
from mx_rec.graph.walk import Op

_MOST_VALUES = 2**24  # That a table's initializer can list.
_NOISE = ("RandomUniform", "RandomStandardNormal", "RandomNormal", "TruncatedNormal")


class _Affine(NamedTuple):
    """`shift + scale * noise`, in every element."""

    shift: float
    scale: float = 0.0
    noise: Op | None = None


def initializer_of(uses: Uses) -> Any:
    """What `create_table` takes for rows of the same distribution, or for the very same constants."""
    value = _value_of(uses)
    found = _affine(value)
    if found is None:
        if behind(value).type != "Const" or value.shape.num_elements() > _MOST_VALUES:
            raise Stays(
                f"starts from {described(behind(value))}, which a table cannot compute row by row. "
                "Give it a uniform, normal, truncated normal or constant initializer, and restore "
                "any pretrained rows from a checkpoint"
            )
        rows = tf.get_static_value(behind(value).outputs[0])
        if not np.isfinite(rows).all():
            raise Stays("starts with values that are not finite")
        return rows.reshape(len(rows), -1)
    shift, scale, noise = found
    if noise is None or scale == 0:
        return tf.constant_initializer(shift)
    seed = _seed_of(noise)
    if "Uniform" in noise.type:
        return tf.random_uniform_initializer(*sorted([shift, shift + scale]), seed=seed)
    if "Truncated" in noise.type:
        return tf.truncated_normal_initializer(shift, abs(scale), seed=seed)
    return tf.random_normal_initializer(shift, abs(scale), seed=seed)


def slot_value_of(uses: Uses) -> float:
    found = _affine(_value_of(uses))
    if found is None or found.noise is not None:
        raise Stays(f"has a slot, '{uses.variable.op.name}', that does not start as one constant")
    return found.shift


def _value_of(uses: Uses) -> tf.Tensor:
    if uses.initializer is None:
        raise Stays(f"has no op that initializes '{uses.variable.op.name}'")
    return uses.initializer.inputs[1]


def _affine(tensor: tf.Tensor) -> _Affine | None:
    op = behind(tensor)
    if op.type == "Const":
        return _constant(op)
    if op.type.replace("Stateless", "").replace("V2", "") in _NOISE:
        return _Affine(0.0, 1.0, op)
    if op.type == "Fill":
        return _affine(op.inputs[1])
    if op.type not in ("Add", "AddV2", "Sub", "Mul", "RealDiv"):
        return None
    left, right = map(_affine, op.inputs)
    if left is None or right is None or (left.noise and right.noise):
        return None
    noise = left.noise or right.noise
    if noise and not noise.outputs[0].shape.is_compatible_with(tensor.shape):
        return None
    if op.type == "Mul":
        scale = left.scale * right.shift + right.scale * left.shift
        return _Affine(left.shift * right.shift, scale, noise)
    if op.type == "RealDiv":
        is_plain = right.noise is None and right.shift != 0
        return (
            _Affine(left.shift / right.shift, left.scale / right.shift, noise) if is_plain else None
        )
    sign = -1 if op.type == "Sub" else 1
    return _Affine(left.shift + sign * right.shift, left.scale + sign * right.scale, noise)


def _constant(op: Op) -> _Affine | None:
    """A constant that repeats one value stores it once."""
    stored = op.get_attr("value")
    listed = np.frombuffer(stored.tensor_content, np.float32) if stored.tensor_content else None
    values = np.array(stored.float_val or [0.0]) if listed is None else listed
    is_one = op.outputs[0].dtype == tf.float32 and (values == values[0]).all()
    return _Affine(float(values[0])) if is_one and np.isfinite(values[0]) else None


def _seed_of(noise: Op) -> int | None:
    """None leaves it to chance, as the op does."""
    if not noise.type.startswith("Stateless"):
        seeds = [noise.get_attr("seed"), noise.get_attr("seed2")]
        return zlib.crc32(str(seeds).encode()) if any(seeds) else None
    given = noise.inputs[1]
    if given.op.type.startswith("StatelessRandomGetKeyCounter"):
        given = given.op.inputs[0]
    value = tf.get_static_value(given)
    # Keras picks one at random in each process, and ranks have to agree.
    return None if value is None or get_rank_size() > 1 else zlib.crc32(value.tobytes())
