"""The layers."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import types
from typing import Any, Mapping, Sequence

import numpy as np

from mx_rec.compat import keras as keras_compat
from mx_rec.compat import tf
from mx_rec.compat.keras import IS_KERAS_3, keras
from mx_rec.config import arguments, names, settings
from mx_rec.config.history import parse_rule
from mx_rec.config.table import OFF, TableConfig
from mx_rec.embedding import tables
from mx_rec.embedding.keys import COMBINERS
from mx_rec.keras import lookups, optimizers
from mx_rec.keras.saving.layer import SavesTable
from mx_rec.keras.table import KerasTable, check_context

_INITIALIZER = "initializer"


@keras.utils.register_keras_serializable("mx_rec")
class Embedding(SavesTable, keras.layers.Layer):
    """A table as a layer. It has no vocabulary: a key gets its row when it is first trained.

    Call it as `layer(ids, weights=None, timestamps=None)`. The ids are dense, sparse or ragged, and
    -1 and `""` are no key. The result has their shape plus `[output_dim]`, less the last axis if
    pooled. Train it with an optimizer from `for_tables`. See docs/keras.md.

    Args:
        output_dim: A row's width, 1 to 8192.
        embeddings_initializer: A Keras initializer or its name, a function of a shape, or an array.
            See docs/api.md#new-rows.
        combiner: `"sum"`, `"mean"` or `"sqrtn"` pools the last axis, with a call's `weights`.
        mask_zero: Key 0, or `""`, is padding: a combiner leaves it out, and else it is masked.
        key_dtype: `"int64"`, `"int32"` or `"string"`.
        value_dtype: `"bfloat16"` or `"float16"` stores the rows in 16 bits. The result's type is still
            that of the layer's policy. See docs/storage.md#smaller-records.
        device_vocabulary_size: Rows in the cache, which is in host RAM. It needs room for one call's
            distinct keys. If left out it has up to 2²⁰ rows, and with no other size the table grows
            without limit. `"auto"` is as in `create_table`.
        host_vocabulary_size, ssd_vocabulary_size, ssd_data_path, max_ram_bytes: As in `create_table`.
        is_save, is_dp, init_param, all2all_gradients_op, padding_keys: The same.
        keep_strings, when_full: The same.
        access_threshold: A key gets a row once training has seen it this often.
        faae_coefficient: What each occurrence counts as.
        eviction_threshold: `table.evict()` drops keys not trained for this long, by the calls'
            `timestamps`. See docs/api.md#admission-and-eviction.
        serving_default_value: What a key with no row gives, in place of zeros: a number or a row.
            With `"initializer"`, outside training it gives the row that it would start with.
        **kwargs: Those of any layer. Checkpoints know the table by the layer's `name`.

    Attributes:
        table: Its keys and rows.
        token: A weight with no elements. Its gradient is the table's: `IndexedSlices` by key.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range.
        RuntimeError: It is built or called in a `tf.Graph`, under XLA or under `tf.distribute`.

    Example:
        >>> import keras
        >>> items = Embedding(2, name="items", embeddings_initializer="ones", combiner="sum")
        >>> model = keras.Sequential([keras.Input([2], dtype="int64"), items])
        >>> model.compile(for_tables(keras.optimizers.SGD(0.125)), "mse")
        >>> _ = model.fit(np.array([[7, 10**15]]), np.zeros([1, 2]), verbose=0)
        >>> model.predict(np.array([[7, 8]]), verbose=0).tolist(), items.table.size()
        ([[0.75, 0.75]], 2)
    """

    def __init__(
        self,
        output_dim: int,
        *,
        embeddings_initializer: Any = "uniform",
        combiner: str | None = None,
        mask_zero: bool = False,
        key_dtype: Any = "int64",
        value_dtype: Any = "float32",
        device_vocabulary_size: int | str | None = None,
        host_vocabulary_size: int = 0,
        ssd_vocabulary_size: int = 0,
        ssd_data_path: str | Sequence[str] = (".",),
        max_ram_bytes: int | None = None,
        is_save: bool = True,
        is_dp: bool = False,
        init_param: float = 1.0,
        all2all_gradients_op: str = "sum_gradients_and_div_by_ranksize",
        padding_keys: int | Sequence[int] | None = None,
        keep_strings: bool = False,
        when_full: str = "error",
        access_threshold: int | None = None,
        faae_coefficient: int | None = None,
        eviction_threshold: int | None = None,
        serving_default_value: Any = None,
        **kwargs: Any,
    ) -> None:
        _refuse_dense_arguments(kwargs)
        super().__init__(**kwargs)
        name = names.cleaned(self.name)
        if not names.fits_table(name):
            raise ValueError(f"A table's name is {names.TABLE_RULE}, not {self.name!r}.")
        check_context(name)
        of = f"of table '{name}'"
        self.embeddings_initializer = _initializer(embeddings_initializer)
        self.combiner = combiner and arguments.choice(f"combiner {of}", combiner, COMBINERS)
        self.mask_zero = arguments.flag(f"mask_zero {of}", mask_zero)
        storage = {
            "key_dtype": key_dtype,
            "value_dtype": value_dtype,
            "host_vocabulary_size": host_vocabulary_size,
            "ssd_vocabulary_size": ssd_vocabulary_size,
            "ssd_data_path": ssd_data_path,
            "max_ram_bytes": max_ram_bytes,
            "is_save": is_save,
            "is_dp": is_dp,
            "init_param": init_param,
            "all2all_gradients_op": all2all_gradients_op,
            "padding_keys": padding_keys,
            "keep_strings": keep_strings,
            "when_full": when_full,
        }
        history = {
            "access_threshold": access_threshold,
            "faae_coefficient": faae_coefficient,
            "eviction_threshold": eviction_threshold,
        }
        is_sized = device_vocabulary_size is not None
        has_limit = is_sized or host_vocabulary_size or ssd_vocabulary_size
        config = tables.parse(
            name,
            output_dim,
            self.embeddings_initializer,
            seed=keras_compat.global_seed(),
            device_vocabulary_size=device_vocabulary_size if is_sized else tables.AUTOMATIC,
            unlimited=bool(settings.current().use_dynamic_expansion) or not has_limit,
            **storage,
        )
        self.output_dim = config.dim
        self._default = None
        if isinstance(serving_default_value, str) and serving_default_value == _INITIALIZER:
            config = dataclasses.replace(config, reads_initial_rows=True)
        elif serving_default_value is not None:
            self._default = _row(f"serving_default_value {of}", serving_default_value, config.dim)
        given = {
            **storage,
            **history,
            "device_vocabulary_size": device_vocabulary_size,
            "serving_default_value": serving_default_value,
            "key_dtype": config.key_dtype,
            "value_dtype": config.value_dtype,
        }
        self._given = types.MappingProxyType(given)  # Keras would track a dict.
        self.table = KerasTable(_with_history(config, history))

        self.supports_jit = False
        self.supports_masking = self.mask_zero
        keras_compat.take_inputs_as_they_are(self)
        on_apply = functools.partial(optimizers.check_adapted, name)
        self.token = keras_compat.add_token(self, config.dim, on_apply)
        self.token.mx_rec_table = self.table
        self._save_table_with(self.table.handle_variable, self.token)
        self.built = True

    def get_config(self) -> dict[str, Any]:
        start = self.embeddings_initializer
        start = (
            start.tolist() if isinstance(start, np.ndarray) else keras.initializers.serialize(start)
        )
        return {
            **super().get_config(),
            "output_dim": self.output_dim,
            "embeddings_initializer": start,
            "combiner": self.combiner,
            "mask_zero": self.mask_zero,
            **{name: _plain(value) for name, value in self._given.items()},
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> Embedding:
        twin: Embedding = self.from_config(self.get_config())
        twin.set_weights(self.get_weights())
        return twin

    @tf.autograph.experimental.do_not_convert
    def call(
        self, inputs: Any, weights: Any = None, timestamps: Any = None, training: bool | None = None
    ) -> Any:
        (rows,) = lookups.look_up([self._lookup(inputs, weights, timestamps)], training)
        return tf.cast(rows, self.compute_dtype)

    def _lookup(self, ids: Any, weights: Any, timestamps: Any) -> lookups.Lookup:
        token = self.token if self.trainable else None
        return lookups.Lookup(
            self.table,
            token,
            ids,
            weights,
            timestamps,
            self.combiner,
            self.mask_zero,
            self._default,
        )

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if not self.mask_zero or self.combiner is not None:
            return None
        return keras_compat.not_padding(
            inputs, "" if self.table.config.key_dtype == "string" else 0
        )

    def compute_output_shape(self, input_shape: Any) -> Any:
        shape = (*tuple(input_shape)[: -1 if self.combiner else None], self.output_dim)
        return shape if IS_KERAS_3 else tf.TensorShape(shape)

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        shape = self.compute_output_shape(inputs.shape)
        ragged = {"ragged": True} if getattr(inputs, "ragged", False) and len(shape) > 2 else {}
        return keras.KerasTensor(shape, self.compute_dtype, **ragged)


@keras.utils.register_keras_serializable("mx_rec")
class EmbeddingCollection(keras.layers.Layer):
    """Looks up several features at once. Their tables share one op, and work side by side.

    Call it as `layer(ids, weights=None, timestamps=None)`. `ids` is a dict with every feature, and
    `weights` one with any of them. It gives a dict of results. `timestamps` go to the tables that
    evict.

    Args:
        embeddings: Each feature's `Embedding`, by name. Features may share one.
        **kwargs: Those of any layer.

    Raises:
        TypeError: `embeddings` is not such a dict.

    Example:
        >>> items, users = Embedding(4, name="items"), Embedding(2, name="users")
        >>> features = EmbeddingCollection({"item": items, "seen": items, "user": users})
        >>> rows = features({"item": [7], "seen": [[7, 8]], "user": [7]}, training=True)
        >>> rows["seen"].shape.as_list(), items.table.size(), users.table.size()
        ([1, 2, 4], 2, 1)
    """

    def __init__(self, embeddings: Mapping[str, Embedding], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        pairs = list(embeddings.items()) if isinstance(embeddings, Mapping) else []
        if not pairs or not all(isinstance(k, str) and isinstance(v, Embedding) for k, v in pairs):
            raise TypeError(
                "An EmbeddingCollection takes a dict from features' names to mx_rec.keras.Embedding "
                f"layers, not {embeddings!r}."
            )
        self.embeddings = list({id(layer): layer for _, layer in pairs}.values())
        places = {feature: self.embeddings.index(layer) for feature, layer in pairs}
        self._places = types.MappingProxyType(places)
        self.supports_jit = False
        self.supports_masking = any(layer.mask_zero for layer in self.embeddings)
        keras_compat.take_inputs_as_they_are(self)
        self.built = True

    def get_config(self) -> dict[str, Any]:
        layers = [keras_compat.serialize_shared(layer) for layer in self.embeddings]
        return {**super().get_config(), "embeddings": layers, "features": dict(self._places)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> EmbeddingCollection:
        config = dict(config)
        layers = [keras.utils.deserialize_keras_object(each) for each in config.pop("embeddings")]
        return cls(
            {name: layers[place] for name, place in config.pop("features").items()}, **config
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> EmbeddingCollection:
        layers = {name: self.embeddings[place] for name, place in self._places.items()}
        return type(self)(copy.deepcopy(layers, memo), **super().get_config())

    def _layers_for(self, ids: Any, weights: Any = None) -> dict[str, Embedding]:
        known = set(self._places)
        if not isinstance(ids, Mapping) or set(ids) != known or not set(weights or ()) <= known:
            raise ValueError(
                f"Layer '{self.name}' takes a dict of ids for just the features {sorted(known)}, and "
                "one of weights for any of them."
            )
        return {feature: self.embeddings[place] for feature, place in self._places.items()}

    @tf.autograph.experimental.do_not_convert
    def call(
        self, inputs: Any, weights: Any = None, timestamps: Any = None, training: bool | None = None
    ) -> dict[str, Any]:
        layers = self._layers_for(inputs, weights)
        evicting = [x for x in self.embeddings if x.table.config.eviction_threshold != OFF]
        wanted = [
            layer._lookup(
                inputs[feature],
                (weights or {}).get(feature),
                timestamps if layer in evicting or not evicting else None,
            )
            for feature, layer in layers.items()
        ]
        results = zip(layers.items(), lookups.look_up(wanted, training))
        return {name: tf.cast(rows, layer.compute_dtype) for (name, layer), rows in results}

    def compute_mask(self, inputs: Any, mask: Any = None) -> dict[str, Any]:
        return {name: x.compute_mask(inputs[name]) for name, x in self._layers_for(inputs).items()}

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        layers = self._layers_for(inputs)
        return {name: layer.compute_output_spec(inputs[name]) for name, layer in layers.items()}


def _refuse_dense_arguments(kwargs: Mapping[str, Any]) -> None:
    every_row = "acts on every row in every step. Use activity_regularizer, or a weight_decay."
    reasons = {
        "input_dim": "bounds the keys, and any key fits a table. Give it vocabulary sizes, or none.",
        "weights": "is for a matrix. Use layer.table.assign(keys, rows).",
        "embeddings_regularizer": every_row,
        "embeddings_constraint": every_row,
    }
    for name, reason in reasons.items():
        if name in kwargs:
            raise TypeError(f"mx_rec.keras.Embedding does not take {name}, which {reason}")


def _initializer(given: Any) -> Any:
    if isinstance(given, (np.ndarray, list, tuple)) or tf.is_tensor(given):
        return np.array(given)
    return keras.initializers.get(given) if isinstance(given, (str, dict, type)) else given


def _with_history(config: TableConfig, history: Mapping[str, Any]) -> TableConfig:
    rule = parse_rule(f"of table '{config.name}'", history)
    if config.combines_counts and rule.access_threshold != OFF:
        raise ValueError(
            f"Table '{config.name}' is a Keras layer, which counts its keys alone, and "
            "USE_COMBINE_FAAE is set. Unset it."
        )
    return dataclasses.replace(
        config,
        access_threshold=rule.access_threshold,
        eviction_threshold=rule.eviction_threshold,
        count_per_occurrence=rule.faae_coefficient,
    )


def _row(what: str, value: Any, dim: int) -> np.ndarray:
    row = np.asarray(value)
    if row.dtype.kind not in "iuf" or row.shape not in ((), (1,), (dim,)):
        raise ValueError(
            f"{what} must be a number, a row of {dim}, or {_INITIALIZER!r}, not {value!r}."
        )
    return row.astype(np.float32)


def _plain(value: Any) -> Any:
    """An argument, as JSON can hold it."""
    if isinstance(value, (list, tuple, set, range)):
        return [_plain(each) for each in value]
    if isinstance(value, (np.ndarray, np.generic)) or tf.is_tensor(value):
        return np.asarray(value).tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else getattr(value, "value", value)
