"""Builds the dataset that runs a cut, and the ops that read it. It changes no op's inputs."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from typing import Sequence

from mx_rec.compat import datasets, functions, tf
from mx_rec.compat.datasets import Specs, described
from mx_rec.config import settings
from mx_rec.graph.cuts import Cut
from mx_rec.graph.inputs import Input
from mx_rec.native import ops
from mx_rec.v1.inputs import caps, iterators
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.input_state import Probe, Tensors


@dataclass(frozen=True, eq=False)
class Replacement:
    iterator: tf.Tensor
    datasets: dict[tf.Operation, tf.Tensor]  # For each of the old iterator's initializers.


class Pipeline:
    """Its batches hold the old GetNext's outputs, then the exports, then a token for the awaited."""

    def __init__(self, source: Input, cut: Cut, capped: caps.Plan) -> None:
        self.source, self.cut, self._capped = source, cut, capped
        old = source.get_next
        self._name = old.name
        self._settings = settings.current()
        self._probe = probe = graph_model.of(old.graph).inputs.probe
        self._old_specs = datasets.specs_of(old)
        self._specs = self._new_specs()
        # A string handle holds its op's name, and so tells a new iterator from any other.
        self._label = "" if source.handle is None else f"mx_rec_{uuid.uuid4().hex}"

        self.function = functions.define(
            "mx_rec_cut",
            cut.copied + cut.moved,
            [*old.outputs, *cut.captures],
            [*old.outputs, *cut.exports],
            cut.awaited,
        )
        self._mapped = self._map_function()
        self.replacements = {iterator: self._replace(iterator) for iterator in source.iterators}

        with tf.control_dependencies(old.control_inputs):
            outputs = probe.in_step(self._name, self._read) if probe else self._read()
        for new, tensor in zip(outputs, [*old.outputs, *cut.exports]):
            new.set_shape(tensor.shape)
        self.batch = outputs[: len(old.outputs)]
        self.exports = outputs[len(old.outputs) :][: len(cut.exports)]
        self.done = outputs[-1].op

    def _new_specs(self) -> list[tf.TensorSpec]:
        is_static = all(spec.shape.is_fully_defined() for spec in self._old_specs)
        specs = [tf.TensorSpec([], tf.variant)] if self.source.is_optional else [*self._old_specs]
        for tensor in self.cut.exports:
            # An iterator checks its shapes, and a size from `set_shape` may not fit a short batch.
            shape, rank = tensor.shape, tensor.shape.ndims
            specs.append(
                tf.TensorSpec(shape if is_static or not rank else [None] * rank, tensor.dtype)
            )
        return specs + [tf.TensorSpec([], tf.bool)] * bool(self.cut.awaited)

    def _assemble(self, dataset: tf.Tensor) -> tf.Tensor:
        """The program's dataset, which already has its step cap, with the new stages after it."""
        chosen = self._settings
        if self._probe:
            wrapped = tf.data.experimental.from_variant(dataset, tuple(self._old_specs))
            dataset = tf.data.experimental.to_variant(self._probe.source(self._name, wrapped))
        dataset = self._pin_reader(dataset, self._old_specs)
        threads = 1 if self.cut.with_effects else chosen.prepare_threads
        dataset = datasets.ordered_map(
            dataset, self._mapped, self.cut.captures, threads, self._specs
        )
        if chosen.prefetch_batches:
            dataset = tf.raw_ops.PrefetchDataset(
                input_dataset=self._pin_reader(dataset, self._specs),
                buffer_size=chosen.prefetch_batches,
                **described(self._specs),
            )
        # Pinned threads must be the pipeline's own, since the step runs on the shared ones.
        pool = chosen.pipeline_threads or len(chosen.pipeline_cpus or ())
        if pool:
            dataset = tf.raw_ops.PrivateThreadPoolDataset(
                input_dataset=dataset, num_threads=pool, **described(self._specs)
            )
        return dataset

    def _map_function(self) -> functions.Function:
        if not (self._probe or self.source.is_optional or self._settings.pipeline_cpus):
            return self.function
        size, probe = len(self._old_specs), self._probe or Probe()

        def build(inputs: Tensors) -> Tensors:
            batch = probe.before_cut(self._name, self._pinned(inputs[:size]))
            if self.source.is_optional:
                batch = [tf.raw_ops.OptionalFromValue(components=batch)]
            outputs = functions.call(self.function, [*batch, *inputs[size:]])
            return probe.after_cut(self._name, outputs)

        captured = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in self.cut.captures]
        return functions.trace("mx_rec_map", build, [*self._old_specs, *captured])

    def _pinned(self, tensors: Tensors) -> Tensors:
        if not self._settings.pipeline_cpus:
            return tensors
        with tf.control_dependencies([ops.pin_thread(self._settings.pipeline_cpus)]):
            return list(tf.identity_n(tensors))

    def _pin_reader(self, dataset: tf.Tensor, specs: Specs) -> tf.Tensor:
        """Pins the background thread that reads `dataset`, with a map that runs on its caller."""
        if not self._settings.pipeline_cpus:
            return dataset
        return tf.raw_ops.MapDataset(
            input_dataset=dataset,
            other_arguments=[],
            f=functions.trace("mx_rec_pin", self._pinned, specs),
            use_inter_op_parallelism=False,
            preserve_cardinality=True,
            **described(specs),
        )

    def _replace(self, old: tf.Operation) -> Replacement:
        common = {"shared_name": "", "container": "", **described(self._specs)}
        common["name"] = self._label or "iterator"
        with tf.device(old.device):
            if old.type == iterators.ONE_SHOT:
                factory = iterators.factory_of(self._assemble(self._capped.dataset_of(old)))
                return Replacement(
                    tf.raw_ops.OneShotIterator(dataset_factory=factory, **common), {}
                )
            starts = iterators.initializers(old)
            made = {op: self._assemble(self._capped.dataset_of(op)) for op in starts}
            return Replacement(tf.raw_ops.IteratorV2(**common), made)

    def _read(self) -> Tensors:
        if self.source.handle is not None:
            return self._read_handle(self.source.handle)
        (replacement,) = self.replacements.values()
        with tf.device(replacement.iterator.device):
            if self.source.is_optional:
                return self._read_optional(replacement.iterator)
            outputs = _get_next(replacement.iterator, self._specs)
        self.get_next = outputs[0].op
        return outputs

    def _cut_in_step(self, batch: Sequence[tf.Tensor]) -> Tensors:
        return functions.call(self.function, [*batch, *self.cut.captures])

    def _read_handle(self, handle: tf.Tensor) -> Tensors:
        """The handle may name an iterator that was not replaced. Its cut then runs in the step."""

        def read(specs: Specs) -> Tensors:
            named = tf.raw_ops.IteratorFromStringHandleV2(string_handle=handle, **described(specs))
            return _get_next(named, specs)

        parts = tf.raw_ops.StringSplitV2(input=tf.reshape(handle, [1]), sep=self._label).values
        outputs = tf.cond(
            tf.size(parts) > 1,
            lambda: read(self._specs),
            lambda: self._cut_in_step(read(self._old_specs)),
            strict=True,
        )
        self.get_next = outputs[0].op
        return outputs

    def _read_optional(self, iterator: tf.Tensor) -> Tensors:
        """After the last batch the cut runs in the step, on the empty optional."""
        optional = tf.raw_ops.IteratorGetNextAsOptional(iterator=iterator, **described(self._specs))
        self.get_next = optional.op
        has_value = tf.raw_ops.OptionalHasValue(optional=optional)

        def value() -> Tensors:
            return list(tf.raw_ops.OptionalGetValue(optional=optional, **described(self._specs)))

        # Apart, so that asking whether there is a batch never runs the cut.
        old = tf.cond(has_value, lambda: value()[0], lambda: tf.raw_ops.OptionalNone())
        rest = tf.cond(
            has_value, lambda: value()[1:], lambda: self._cut_in_step([old])[1:], strict=True
        )
        return [old, *rest]


def _get_next(iterator: tf.Tensor, specs: Specs) -> Tensors:
    return list(tf.raw_ops.IteratorGetNext(iterator=iterator, **described(specs)))
