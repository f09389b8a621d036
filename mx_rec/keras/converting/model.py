"""Decides which layers become tables, and then makes a copy of the model that has them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Sequence

import numpy as np

from mx_rec.compat import keras_copies, keras_models, keras_optimizers
from mx_rec.compat.keras import keras
from mx_rec.config import names
from mx_rec.config.arguments import INT64_MAX
from mx_rec.config.conversion import (
    ConversionOptions,
    ConversionReport,
    Demand,
    TierSizes,
    VariableReport,
    choose_sizes,
)
from mx_rec.config.table import MAX_DIM
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.keras import layers, rules
from mx_rec.keras.converting import buckets, obstacles, readers
from mx_rec.keras.converting.layer import Embedding
from mx_rec.keras.converting.obstacles import Stays
from mx_rec.keras.optimizers import for_tables
from mx_rec.log import logger


@dataclass(eq=False)
class _Plan:
    """For one big `Embedding`."""

    layer: Any
    stays_because: str | None = None
    optimizers: Sequence[Any] = ()  # Those that train it, or will.
    hashes: Sequence[Any] = ()  # The layers that lose their buckets for it.
    sizes: Sequence[int] = ()
    notes: list[str] = field(default_factory=list)

    @property
    def matrix(self) -> Any:
        return keras_models.matrix_of(self.layer)

    @property
    def names(self) -> list[str]:
        """Its layer's, and its variable's as it is before and after the layer is built."""
        name = self.layer.name
        built = [] if self.matrix is None else [getattr(self.matrix, "path", self.matrix.name)]
        return [name, f"{name}/embeddings", *built]

    @property
    def is_trainable(self) -> bool:
        return bool(self.layer.trainable and getattr(self.matrix, "trainable", True))

    @property
    def trained_by(self) -> list[Any]:
        """The optimizers that have updated it."""
        inner = map(keras_optimizers.inner, self.optimizers)
        built = [each for each in inner if keras_models.place_of(each, self.matrix) is not None]
        return [each for each in built if int(each.iterations.numpy())]

    def report(self) -> VariableReport:
        name, shape = self.layer.name, (self.layer.input_dim, self.layer.output_dim)
        if self.stays_because:
            return VariableReport(name, shape, stays_because=self.stays_because)
        return VariableReport(
            name, shape, names.cleaned(name), None, (*self.sizes,), (*self.notes,)
        )


def converted(model: Any, options: ConversionOptions) -> Any:
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"convert takes a model of tf.keras, and this one is of {type(model).__module__}. For "
            "tf_keras, set TF_USE_LEGACY_KERAS=1 before TensorFlow is imported."
        )
    every_layer = keras_models.layers_of(model)
    if any(isinstance(layer, layers.Embedding) for layer in every_layer):
        raise ValueError(
            f"Model '{model.name}' has tables already. Convert a model that has only Keras's own "
            "Embedding layers, or write the others as mx_rec.keras.Embedding too."
        )
    contents = keras_copies.Contents(model)
    optimizers = _optimizers_in(contents)
    for each in (*every_layer, *optimizers):
        if keras_copies.has_pending_restore(each):
            raise ValueError(
                f"Model '{model.name}' waits for values from a checkpoint, as its "
                f"{type(each).__name__} is not built yet. Convert it first, and then load the "
                "checkpoint into the converted model."
            )
    read = readers.find(contents)
    plans = [
        _plan(layer, contents, read.get(id(layer)), optimizers, options)
        for layer in every_layer
        if keras_models.is_stock_embedding(layer) and layer.input_dim >= options.min_rows
    ]
    for pattern in options.idle_patterns([name for plan in plans for name in plan.names]):
        logger.warning("exclude has %r, which is in no big Embedding's name.", pattern)
    chosen = [plan for plan in plans if plan.stays_because is None]
    penalties = readers.penalties(contents)
    for plan in (plan for plan in chosen if id(plan.layer) in penalties and plan.is_trainable):
        plan.notes.append(
            f"{penalties[id(plan.layer)]} seems to penalize a list of weights, which no longer has "
            "these rows. If that covered them, the loss changes: use an activity_regularizer, or "
            "exclude the layer."
        )
    if options.collision_free:
        _drop_buckets(model, chosen)
    demands = [Demand(None if p.hashes else p.layer.input_dim, p.layer.output_dim) for p in chosen]
    for plan, sizes in zip(chosen, choose_sizes(options, demands, get_rank_size())):
        plan.sizes = sizes
    copy = _apply(contents, chosen, options)
    report = ConversionReport(tuple(plan.report() for plan in plans))
    vars(copy)["conversion_report"] = report
    is_plain = chosen and len(chosen) == len(plans) and not penalties
    (logger.info if is_plain else logger.warning)("%s", report)
    return copy


def _optimizers_in(contents: keras_copies.Contents) -> list[Any]:
    """Without those that a LossScaleOptimizer wraps."""
    found = [each for each in contents.objects.values() if keras_copies.is_optimizer(each)]
    wrapped = [keras_optimizers.inner(x) for x in found if keras_optimizers.inner(x) is not x]
    return [each for each in found if each not in wrapped]


def _plan(
    layer: Any,
    contents: keras_copies.Contents,
    reader: str | None,
    optimizers: Sequence[Any],
    options: ConversionOptions,
) -> _Plan:
    plan = _Plan(layer)
    try:
        if any(map(options.excludes, plan.names)):
            raise Stays("is excluded")
        if layer.output_dim > MAX_DIM:
            raise Stays(f"has wider rows than a table's {MAX_DIM}")
        if not names.fits_table(names.cleaned(layer.name)):
            raise Stays(f"has a name that no table can have, which is {names.TABLE_RULE}")
        obstacles.check_layer(layer, contents, reader)
        if obstacles.given_rows(layer) is None and obstacles.row_initializer(layer) is None:
            raise Stays(
                "has an initializer that a table cannot compute row by row. Build the model first, "
                "or give it a uniform, normal, truncated normal or constant one"
            )
        for optimizer in optimizers:
            inner = keras_optimizers.inner(optimizer)
            is_built_with = keras_models.place_of(inner, plan.matrix) is not None
            if is_built_with or (plan.is_trainable and not keras_models.is_built(inner)):
                plan.notes += obstacles.check_optimizer(inner, plan.matrix, options.lazy_adam)
                plan.optimizers = [*plan.optimizers, optimizer]
        if sum(bool(rules.slots(keras_optimizers.inner(each))) for each in plan.optimizers) > 1:
            raise Stays("may be trained by several optimizers, and a table holds the slots of one")
        if plan.is_trainable and not optimizers:
            plan.notes.append("Train it with mx_rec.keras.for_tables(optimizer).")
    except Stays as reason:
        plan.stays_because = str(reason)
    return plan


def _drop_buckets(model: Any, plans: Sequence[_Plan]) -> None:
    kept = {}
    for plan in plans:
        if not plan.is_trainable or plan.trained_by:
            kept[plan.layer] = "its rows are trained or frozen, and belong to buckets"
        elif obstacles.row_initializer(plan.layer) is None:
            kept[plan.layer] = "its initializer cannot give a row for any key"
    hashes, kept = buckets.find(model, [plan.layer for plan in plans], kept)
    for plan in plans:
        plan.hashes = hashes.get(plan.layer, ())
        if plan.hashes:
            plan.notes.append("Its hash buckets are gone, and each value starts with a new row.")
        else:
            plan.notes.append(f"It keeps any hash buckets, as {kept[plan.layer]}.")


def _apply(
    contents: keras_copies.Contents, plans: Sequence[_Plan], options: ConversionOptions
) -> Any:
    copier = keras_copies.Copier(contents)
    tables = [_table_for(plan, options) for plan in plans]
    for plan, table in zip(plans, tables):
        copier.replace(plan.layer, table)
        if plan.matrix is not None:
            copier.replace(plan.matrix, table.token)
        for optimizer in map(keras_optimizers.inner, plan.optimizers):
            for slots in keras_models.slots_of(optimizer, plan.matrix):
                for slot in slots:
                    copier.replace(slot, keras_copies.empty_like(slot))
    model = copier.run()
    parts = keras_models.layers_of(model) if plans else []
    leaves_xla = [keras_models.stop_compiling_with_xla(each) for each in parts]
    for each in parts:
        # One trace would serve for training and inference, and a table looks up otherwise in each.
        if any(isinstance(layer, Embedding) for layer in keras_models.layers_of(each)):
            keras_models.stop_tracing_call(each)
    for plan, table in zip(plans, tables):
        for each in plan.hashes:
            copier.copy_of(each).num_bins = INT64_MAX
        for optimizer in plan.optimizers:
            old = keras_optimizers.inner(optimizer)
            if old.weight_decay and not obstacles.decays(old, plan.matrix):
                keras_models.exclude_from_decay(copier.copy_of(old), table.token)
            for_tables(copier.copy_of(optimizer))
        if any(leaves_xla):
            plan.notes.append("The model is no longer compiled by XLA.")
    copier.trace_datasets()
    return model


def _table_for(plan: _Plan, options: ConversionOptions) -> Embedding:
    old = plan.layer
    table = Embedding(
        None if plan.hashes else old.input_dim,
        old.output_dim,
        embeddings_initializer=obstacles.row_initializer(old) or "zeros",
        mask_zero=bool(old.mask_zero),
        activity_regularizer=old.activity_regularizer,
        name=old.name,
        dtype=old.dtype_policy,
        ssd_data_path=options.ssd_data_path,
        value_dtype=options.value_dtype,
        **TierSizes(*plan.sizes)._asdict(),
        **keras_models.input_arguments(old),
    )
    table.trainable = plan.is_trainable
    rows = None if plan.hashes else obstacles.given_rows(old)
    with_slots = [each for each in plan.trained_by if rules.slots(each)]
    if with_slots:
        table.take_rows_and_slots(rows, with_slots[0])
    elif rows is not None:
        table.take_rows(np.asarray(rows) if plan.matrix is None else rows)
    return table
