"""Ends the input after `max_steps` or `eval_steps` batches, whether or not it is rewritten.

A step that a card runs alone cannot tell other ranks that its input has ended. So that input also
ends where any other rank's does.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Sequence

from mx_rec.compat import datasets, functions, graphs, tf
from mx_rec.config import settings
from mx_rec.distributed import shortest
from mx_rec.log import logger
from mx_rec.v1.inputs import iterators
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.group import Group


@dataclass
class Plan:
    """Capped datasets that are built, and that no iterator reads until `apply`."""

    steps: dict[tf.Operation, int] = field(default_factory=dict)  # By GetNext op.
    uncapped: list[tf.Operation] = field(default_factory=list)  # The iterators that get theirs.
    datasets: dict[tf.Operation, tf.Tensor] = field(default_factory=dict)  # By initializer.
    factories: dict[tf.Operation, functions.Function] = field(default_factory=dict)  # By one-shot.

    def dataset_of(self, op: tf.Operation) -> tf.Tensor:
        """What an initializer, or a one-shot iterator, will read."""
        if op.type == iterators.ONE_SHOT:
            return iterators.one_shot_dataset(op, self.factories.get(op))
        return self.datasets.get(op, op.inputs[0])

    def apply(self) -> None:
        for iterator, factory in self.factories.items():
            functions.set_attribute(iterator, "dataset_factory", factory)
        for initializer, dataset in self.datasets.items():
            graphs.replace_input(initializer, 0, dataset)
        for iterator in self.uncapped:
            graph_model.of(iterator.graph).inputs.capped.add(iterator)


def readers_of(groups: Sequence[Group]) -> dict[tf.Operation, set[bool]]:
    """The GetNext ops that feed these groups, each with the `is_train` of those that it feeds."""
    modes: dict[tf.Operation, set[bool]] = {}
    for group in groups:
        for source in group.sources:
            if source.type in iterators.GET_NEXT:
                modes.setdefault(source, set()).add(group.is_train)
    return dict(sorted(modes.items(), key=lambda item: item[0].name))


def plan(groups: Sequence[Group]) -> Plan:
    current, made = settings.current(), Plan()
    by_mode = {True: current.max_steps, False: current.eval_steps}
    equal = readers_of([group for group in groups if group.batch.needs_equal_inputs])
    if not groups or (set(by_mode.values()) == {settings.NO_CAP} and not equal):
        return made
    state = graph_model.of(groups[0].table.graph)
    known, done = iterators.Iterators(state.graph), state.inputs.capped
    behind = {}
    modes: dict[tf.Operation, set[bool]] = {}
    for get_next, fed in readers_of(groups).items():
        behind[get_next] = known.behind(get_next)
        for iterator in behind[get_next]:
            modes.setdefault(iterator, set()).update(fed)
    caps = {iterator: by_mode[True in fed] for iterator, fed in modes.items()}
    _warn_of_unused(by_mode, {group.is_train for group in groups}, modes)
    together = {found for get_next in equal for found in _only_trained(behind[get_next], modes)}
    for iterator, cap in caps.items():
        if (cap != settings.NO_CAP or iterator in together) and iterator not in done:
            _build(made, iterator, cap, iterator in together)
    made.steps = {
        get_next: caps[found[0]]
        for get_next, found in behind.items()
        if found and caps[found[0]] != settings.NO_CAP
    }
    return made


def _only_trained(
    behind: Sequence[tf.Operation], modes: dict[tf.Operation, set[bool]]
) -> Sequence[tf.Operation]:
    """Ranks evaluate by themselves, so they cannot end an input together that may be for that."""
    if all(modes[iterator] == {True} for iterator in behind):
        return behind
    logger.warning(
        "Training and evaluation share an iterator, so a rank whose training input ends first cannot "
        "tell the others. Give every rank as many batches, or give evaluation its own iterator."
    )
    return ()


def _warn_of_unused(
    by_mode: dict[bool, int], looked_up: set[bool], modes: dict[tf.Operation, set[bool]]
) -> None:
    for is_train in looked_up - {True in fed for fed in modes.values()}:
        if by_mode[is_train] != settings.NO_CAP:
            logger.warning(
                "init's %s has no effect: the %s lookups have no tf.data iterator of their own. "
                "Use Dataset.take, or end the loop yourself.",
                *(("max_steps", "training") if is_train else ("eval_steps", "evaluation")),
            )


def _build(made: Plan, iterator: tf.Operation, cap: int, ends_with_peers: bool) -> None:
    specs = datasets.specs_of(iterator)

    def capped(dataset: tf.Tensor) -> tf.Tensor:
        if cap != settings.NO_CAP:
            described = datasets.described(specs)
            dataset = tf.raw_ops.TakeDataset(input_dataset=dataset, count=cap, **described)
        if not ends_with_peers:
            return dataset
        with graph_model.of(iterator.graph).backend.host_scope():
            own = tf.data.experimental.from_variant(dataset, tuple(specs))
            is_initialized = iterator.type != iterators.ONE_SHOT
            return tf.data.experimental.to_variant(
                shortest.of(own, "the training input", is_initialized)
            )

    made.uncapped.append(iterator)
    with graphs.top_level(iterator.graph), tf.name_scope("mx_rec/"), tf.name_scope("step_cap"):
        with tf.device(None), tf.device(iterator.device):
            if iterator.type == iterators.ONE_SHOT:
                dataset = capped(iterators.one_shot_dataset(iterator))
                made.factories[iterator] = iterators.factory_of(dataset)
            for initializer in iterators.initializers(iterator):
                made.datasets[initializer] = capped(initializer.inputs[0])
