"""What a lookup computes, in ops that every TensorFlow has."""

from __future__ import annotations

from typing import Callable, Mapping, NamedTuple, Sequence

from mx_rec.compat import tf
from mx_rec.embedding.keys import NO_KEY
from mx_rec.saver.freezing import levels, strings
from mx_rec.saver.freezing.encodings import Encoding
from mx_rec.saver.freezing.levels import Level, take


class Part(NamedTuple):
    """A variable that freezing adds. Its handle and its saved tensor have its name."""

    name: str
    dtype: tf.DType
    shape: list[int | None]


class Stored(NamedTuple):
    """A table, as one request sees it."""

    levels: Sequence[Level]
    encoding: Encoding

    def find(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The rows of a vector of keys, and whether each is held."""
        rows, found = levels.find(self.levels, keys)
        return self.encoding.decode(rows), found

    def scan(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Every key, in ascending order, and its place for `rows_at`."""
        keys, places = levels.entries_of(self.levels)
        if len(self.levels) > 1:
            keys, places = levels.without_removed(keys, places)
        return keys[:-1], places[:-1]

    def rows_at(self, places: tf.Tensor) -> tf.Tensor:
        return self.encoding.decode(levels.rows_at(self.levels, places))


class Layout:
    """Where a graph's tables are. Here each is three variables, which make one `Level`."""

    def __init__(
        self,
        scope: str,
        suffix: str,
        sizes: Mapping[str, tuple[int, int]],
        encodings: Mapping[str, Encoding],
    ) -> None:
        """`sizes` has each table's keys and dim. The variables' names end with `suffix`."""
        self.scope, self.suffix, self.sizes, self._encodings = scope, suffix, sizes, encodings

    def encoding_of(self, table: str) -> Encoding:
        return strings.ENCODING if strings.is_strings(table) else self._encodings[table]

    def has_strings(self, table: str) -> bool:
        return strings.name_for(table) in self.sizes

    def saved_parts(self, table: str) -> list[Part]:
        """What the variables files hold of it."""
        (keys, dim), encoding = self.sizes[table], self.encoding_of(table)
        dtypes = (tf.int64, tf.int32, encoding.dtype)
        widths: tuple[list[int], ...] = ([], [], [encoding.width(dim)])
        return [
            Part(f"{self.scope}/{table}/{field}{self.suffix}", dtype, [keys + 1, *width])
            for field, dtype, width in zip(Level._fields, dtypes, widths)
        ]

    def variables(self) -> list[Part]:
        """Those that lookups read."""
        return [part for table in self.sizes for part in self.saved_parts(table)]

    def handle_names(self, table: str) -> list[str]:
        """Those of `variables` that `open` takes."""
        return [part.name for part in self.saved_parts(table)]

    def open(self, table: str, handles: Sequence[tf.Tensor]) -> Stored:
        parts = (
            tf.raw_ops.ReadVariableOp(resource=handle, dtype=part.dtype)
            for handle, part in zip(handles, self.saved_parts(table))
        )
        return Stored([Level(*parts)], self.encoding_of(table))


def read(
    table: Stored,
    lookups: Sequence[tf.Tensor],
    initial_rows: Callable[[tf.Tensor], tf.Tensor] | None = None,
) -> list[tf.Tensor]:
    """The unique keys' rows, whether each was found, and then each lookup's inverse indices."""
    flat = [tf.reshape(lookup, [-1]) for lookup in lookups]
    unique, inverse = tf.unique(tf.concat(flat, 0))
    values, found = table.find(unique)
    if initial_rows is not None:
        unseen = tf.where(~found & tf.not_equal(unique, NO_KEY))
        fresh = initial_rows(tf.gather_nd(unique, unseen))
        values += tf.scatter_nd(unseen, fresh, tf.shape(values, out_type=tf.int64))
    parts = tf.split(inverse, tf.stack([tf.size(part) for part in flat]), num=len(flat))
    shaped = [tf.reshape(part, tf.shape(lookup)) for part, lookup in zip(parts, lookups)]
    return [values, found, *shaped]


def expand(values: tf.Tensor, inverse: tf.Tensor) -> list[tf.Tensor]:
    return [take(values, inverse)]


def pool(
    values: tf.Tensor,
    inverse: tf.Tensor,
    bags: tf.Tensor,
    weights: tf.Tensor,
    bag_count: tf.Tensor,
) -> list[tf.Tensor]:
    """As in `MxRecPool`, empty `weights` are all ones."""
    inverse, weights = tf.reshape(inverse, [-1]), tf.reshape(weights, [-1])
    weights = tf.concat([weights, tf.fill([tf.size(inverse) - tf.size(weights)], 1.0)], 0)
    terms = take(values, inverse) * tf.expand_dims(weights, 1)
    return [tf.unsorted_segment_sum(terms, tf.reshape(bags, [-1]), bag_count)]
