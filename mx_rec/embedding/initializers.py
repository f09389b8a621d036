"""Reads an initializer, so that the engine can make each key's row itself."""

from __future__ import annotations

import math
import secrets
import weakref
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from mx_rec import mode
from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.config.table import Distribution, InitializerConfig, Sample, Sampling, TableConfig
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.embedding import sampling
from mx_rec.log import logger

# Variance scaling whose fans are `dim` in Rec SDK mode too.
BY_DIM = tf.variance_scaling_initializer()

_LIBRARIES = ("tensorflow", "tensorflow_core", "keras", "tf_keras")
_KINDS = (
    "Zeros",
    "Ones",
    "Constant",
    "RandomUniform",
    "RandomNormal",
    "TruncatedNormal",
    "VarianceScaling",
)
# The deviation of a standard normal that is cut at two deviations.
_TRUNCATED_DEVIATION = 0.87962566103423978
_MOST_MATRIX_VALUES = 2**24
# How many spreads from its center the engine may draw a value.
_REACH = {
    Distribution.CONSTANT: 0.0,
    Distribution.UNIFORM: 1.0,
    Distribution.NORMAL: 5.5,
    Distribution.TRUNCATED_NORMAL: 2.0,
}
# Each 16-bit type's largest value, and the next type by range.
_LIMITS = {"float16": (65504.0, "bfloat16"), "bfloat16": (float.fromhex("0x1.fep127"), "float32")}

# What was drawn from initializers that keep a generator of their own, and so never repeat a draw.
_first_draws: weakref.WeakKeyDictionary[Any, dict[object, np.ndarray]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Use:
    """What an initializer is for."""

    table: TableConfig  # Whole, with its sizes.
    scale: float
    graph_seed: int | None

    @property
    def what(self) -> str:
        return f"emb_initializer of table '{self.table.name}'"

    @property
    def dim(self) -> int:
        return self.table.dim

    def rows_for_scaling(self) -> int | None:
        """For an initializer that scales with its shape: the rows that Rec SDK would show it."""
        table = self.table
        if table.unlimited or table.ddr_rows + table.ssd_rows > 0:
            return None
        difference = (
            "An initializer that scales with its shape, as variance scaling does, sees the rows of "
            "a device-only table in Rec SDK. Here it does not, so new rows are larger."
        )
        if not mode.follows_rec_sdk(difference):
            return None
        return math.ceil(table.cache_rows / (1 if table.replicated else get_rank_size()))


def describe(initializer: Any, use: Use) -> InitializerConfig:
    """`initializer` times the scale: by its formula if the engine has that, or else by a sample."""
    if isinstance(initializer, (np.ndarray, list, tuple)) or tf.is_tensor(initializer):
        return _constant(initializer, use)
    if not callable(initializer):
        raise TypeError(
            f"{use.what} must be an initializer, a function of a shape, or an array, not "
            f"{initializer!r}."
        )
    if isinstance(initializer, type):
        initializer = initializer()
    kind = _kind_of(initializer)
    if kind is None:
        return _sampled(initializer, use)
    if kind in ("Zeros", "Ones", "Constant"):
        return _constant(initializer.value if kind == "Constant" else float(kind == "Ones"), use)
    distribution, center, spread = _random(kind, initializer, use)
    seed = initializer.get_config().get("seed")
    if seed is not None:
        seed = arguments.integer(f"The seed of {use.what}", seed, -(2**63), 2**64 - 1)
    elif use.graph_seed is not None:
        seed = int(use.graph_seed)
    else:
        # Ranks have to agree on a new row.
        seed = secrets.randbits(64) if get_rank_size() == 1 else 0
    return InitializerConfig(
        distribution,
        center=arguments.number(f"The mean of {use.what}", center * use.scale),
        spread=arguments.number(f"The spread of {use.what}", spread * use.scale),
        seed=seed % 2**64,
    )


def check_range(start: InitializerConfig, use: Use) -> None:
    """Refuses new rows that the table's type would round to infinity."""
    dtype = use.table.value_dtype
    if dtype not in _LIMITS:
        return
    listed = start.constant_row if start.sample is None else np.frombuffer(start.sample, "<f4")
    drawn = abs(start.center) + _REACH[start.distribution] * abs(start.spread)
    largest, (limit, wider) = np.abs(listed).max(initial=drawn), _LIMITS[dtype]
    if largest > limit:
        raise ValueError(
            f"{use.what} gives values up to {largest:g}, and {dtype} ends at {limit:g}. Scale them "
            f"down, or pass value_dtype=tf.{wider}, which has a wider range."
        )


def _is_stock(cls: type) -> bool:
    return cls.__module__.split(".")[0] in _LIBRARIES


def _kind_of(initializer: Any) -> str | None:
    for base in type(initializer).__mro__:
        if _is_stock(base) and base.__name__ in _KINDS:
            return base.__name__
        # With a method of its own, a user's subclass could compute anything.
        methods = {name for name, member in vars(base).items() if callable(member)}
        if not _is_stock(base) and methods - {"__init__"}:
            break
    return None


def _constant(value: Any, use: Use) -> InitializerConfig:
    if tf.is_tensor(value):
        value = tf.get_static_value(value)
        if value is None:
            raise ValueError(
                f"{use.what} is computed by the graph, and a table's new rows must be known when it "
                "is created. Give it a NumPy array, or an initializer."
            )
    values = _scaled(np.asarray(value), use).ravel()
    if values.size == 1:
        return InitializerConfig(center=float(values[0]))
    if values.size == use.dim:
        return InitializerConfig(constant_row=tuple(values.tolist()))
    is_flat = np.ndim(value) == 1 or np.shape(value)[-1] == use.dim
    if values.size == 0 or values.size % use.dim or not is_flat:
        raise ValueError(
            f"{use.what} has the shape {list(np.shape(value))}. Give it one value, one row of "
            f"{use.dim}, or several such rows."
        )
    if values.size > _MOST_MATRIX_VALUES:
        raise ValueError(
            f"{use.what} has {values.size} values, and a graph holds {_MOST_MATRIX_VALUES} at most. "
            "Save them with mx_rec.saver.checkpoint.write_checkpoint, and warm-start the table."
        )
    return InitializerConfig(sample=Sample(values.astype("<f4").tobytes()))


def _scaled(values: np.ndarray, use: Use) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{use.what} must give numbers, and gives {values.dtype}.")
    scaled = values.astype(np.float64) * use.scale
    arguments.number(f"Each value of {use.what}", np.abs(scaled).max(initial=0))
    return scaled


def _sampled(initializer: Any, use: Use) -> InitializerConfig:
    # Never random: a resumed job has to draw the same sample.
    seed = int(use.graph_seed or 0) % 2**64
    rows, dim = sampling.rows_for(use.dim), use.dim
    sample = _first_draw(initializer, rows, use)
    if sample.shape != (rows, dim):
        return _constant(sample, use)  # It has rows of its own, whatever it is asked for.
    if (sample == sample[0]).all():
        return _constant(sample[0], use)
    sample, way = _scaled(sample, use), Sampling.ROWS
    quarter = _first_draw(initializer, rows // 4, use)
    if quarter.shape == (rows // 4, dim):
        way = sampling.sampling_of(sample)
        power = sampling.power_of_rows(sample, quarter)
        seen = use.rows_for_scaling() if power else None
        if seen is not None and dim <= seen <= rows:
            sample = _scaled(_first_draw(initializer, seen, use), use)
        elif seen is not None:
            sample *= (max(seen, dim) / rows) ** power
    return InitializerConfig(sample=Sample(sample.astype("<f4").tobytes()), sampling=way, seed=seed)


def _first_draw(initializer: Any, rows: int, use: Use) -> np.ndarray:
    seed = zlib.crc32(f"{use.table.name} {use.graph_seed or 0}".encode()) % 2**31
    key = (rows, use.dim, seed)
    try:
        kept = _first_draws.setdefault(initializer, {})
    except TypeError:  # It has no hash, or takes no weak reference.
        kept = {}
    if key in kept:
        return kept[key]
    drawn = _draw(initializer, rows, use, seed)
    if rows == sampling.rows_for(use.dim):
        if drawn.tobytes() == _draw(initializer, rows, use, seed).tobytes():
            return drawn
        logger.warning(
            "The %s draws from a generator of its own. Unless that starts from the same state in "
            "every process, a resumed job gives a new key another row, and ranks refuse to start. "
            "Draw with tf.random or np.random, which are seeded for it.",
            use.what,
        )
    if kept or rows == sampling.rows_for(use.dim):
        kept[key] = drawn
    return drawn


def _draw(initializer: Any, rows: int, use: Use, seed: int) -> np.ndarray:
    """A function that fails on this shape may hold one row for each key of the table."""
    is_stock = _is_stock(type(initializer)) and hasattr(initializer, "get_config")
    if is_stock and initializer.get_config().get("seed", 0) is None:
        # Keras picks a random seed as it makes an initializer.
        initializer = initializer.from_config({**initializer.get_config(), "seed": seed})
    whole = use.table.capacity
    errors = []
    for asked in [rows, whole] if whole * use.dim <= _MOST_MATRIX_VALUES else [rows]:
        try:
            return sampling.draw(initializer, asked, use.dim, seed)
        except Exception as error:  # It is the user's code.
            errors.append(error)
    raise ValueError(
        f"{use.what} failed on the shape {[rows, use.dim]}: {type(errors[0]).__name__}: {errors[0]}. "
        "It is called in a graph of its own, so it cannot use the model's tensors or variables."
    ) from errors[0]


def _fan(initializer: Any, use: Use) -> float:
    """A table has no fixed number of rows, so as a rule both fans are `dim`."""
    if initializer is BY_DIM or initializer.mode == "fan_out":
        return use.dim
    rows = use.rows_for_scaling()
    if rows is None:
        return use.dim
    return rows if initializer.mode == "fan_in" else (rows + use.dim) / 2


def _random(kind: str, initializer: Any, use: Use) -> tuple[Distribution, float, float]:
    if kind == "RandomUniform":
        low = float(initializer.minval)
        high = 1.0 if initializer.maxval is None else float(initializer.maxval)
        return Distribution.UNIFORM, (low + high) / 2, (high - low) / 2
    if kind == "RandomNormal":
        return Distribution.NORMAL, float(initializer.mean), float(initializer.stddev)
    if kind == "TruncatedNormal":
        return Distribution.TRUNCATED_NORMAL, float(initializer.mean), float(initializer.stddev)
    deviation = math.sqrt(initializer.scale / _fan(initializer, use))
    if initializer.distribution == "uniform":
        return Distribution.UNIFORM, 0.0, math.sqrt(3) * deviation
    if initializer.distribution == "untruncated_normal":
        return Distribution.NORMAL, 0.0, deviation
    return Distribution.TRUNCATED_NORMAL, 0.0, deviation / _TRUNCATED_DEVIATION
