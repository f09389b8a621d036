"""One session's host and card. Each distinct run is partitioned once, and joins one inner session."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import threading
from typing import Any, Mapping, Sequence

import numpy as np

from mx_rec.compat import devices, plugin, sessions, tf
from mx_rec.compat.graph_defs import library_of
from mx_rec.emulator import host_queue, mutexes, nodes, program, pruning, repeating, report
from mx_rec.emulator.delays import Delays
from mx_rec.emulator.partitioning import Partition, partition
from mx_rec.emulator.settings import Settings

# A card waits for its channels on no thread of the host's, and here each such wait holds one.
_THREADS = 32


@dataclasses.dataclass(frozen=True)
class _Plan:
    """A distinct run, in the inner session's tensors and ops."""

    number: int
    feeds: Mapping[str, Any]
    fetches: list[Any]
    targets: list[Any]
    waits: Sequence[mutexes.Wait]
    placement: report.Run
    meters: Sequence[program.Meter]
    readings: Mapping[str, Any]
    loop: repeating.Loop | None


class Card(sessions.Runner):
    def __init__(
        self,
        outer: tf.Session,
        settings: Settings,
        printer: report.Printer | None,
        delays: Delays | None,
    ) -> None:
        self._settings = settings
        self._printer, self._delays = printer, delays
        self._config = _without_plug_in(devices.config_of(outer))
        self._snapshot = pruning.Snapshot(outer.graph)
        self._session = sessions.BareSession(_for_programs(self._config))
        self._repeater = repeating.Repeater(self._session, settings.iterations)
        self._lock = threading.Lock()
        self._overlaps = mutexes.Overlaps()
        self._numbers = itertools.count(1)
        self._plans: dict[object, _Plan] = {}
        self._functions: set[str] = set()
        self._shared: set[str] = set()
        self._is_closed = False

    def run(
        self,
        feeds: Mapping[str, Any],
        fetches: Sequence[str],
        targets: Sequence[str],
        options: Any,
        metadata: Any,
    ) -> list[Any]:
        distinct = sorted(set(fetches))
        is_measured = self._printer is not None or report.is_recording()
        try:
            plan = self._plan(frozenset(feeds), tuple(distinct), tuple(sorted(set(targets))))
            values_fed = {tensor: feeds[name] for name, tensor in plan.feeds.items()}
            admitted = self._overlaps.admitted(plan.waits)
            with admitted, self._repeater.launch(plan.loop, options) as launch:
                if plan.loop is not None:
                    ticket = self._session.tensor(f"{plan.loop.ticket}:0")
                    values_fed[ticket] = np.array(launch.number, np.int64)
                values = self._session.run(
                    values_fed,
                    [*plan.fetches, *(plan.readings.values() if is_measured else ())],
                    plan.targets,
                    options,
                    metadata,
                )
        except tf.errors.OpError as error:
            raise type(error)(None, None, program.restored_message(error.message)) from None
        if is_measured:
            run = _measured(plan, dict(zip(plan.readings, values[len(distinct) :])))
            run = dataclasses.replace(run, iterations=launch.iterations)
            report.record(run)
            if self._printer is not None:
                self._printer.print(plan.number, _summary([*targets, *distinct]), run)
        by_name = dict(zip(distinct, values))
        return [by_name[name] for name in fetches]

    def restore_names(self, metadata: tf.RunMetadata) -> None:
        program.restore_names(metadata)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._plans.clear()
            self._snapshot.clear()
        self._session.close()

    def _plan(
        self, feeds: frozenset[str], fetches: tuple[str, ...], targets: tuple[str, ...]
    ) -> _Plan:
        with self._lock:
            if self._is_closed:
                raise tf.errors.CancelledError(None, None, "Session has been closed.")
            self._snapshot.update()
            if (feeds, fetches, targets) not in self._plans:
                self._plans[feeds, fetches, targets] = self._new_plan(feeds, fetches, targets)
            return self._plans[feeds, fetches, targets]

    def _new_plan(
        self, feeds: frozenset[str], fetches: Sequence[str], targets: Sequence[str]
    ) -> _Plan:
        number, session = next(self._numbers), self._session
        graph_def = self._snapshot.for_run(feeds, fetches, targets, self._config, f"run_{number}")
        if self._settings.sends_batches_to_card:
            host_queue.append_to_pipelines(graph_def)
        if any(node.op == "MxRecPlanner" for node in graph_def.node):
            from mx_rec.emulator import channel_ops

            channel_ops.use_library()  # The graph may have been imported, and not built here.
        parts = partition(graph_def, self._settings)
        waits = mutexes.waits_of(parts)
        repeat, pause = self._repeater.function, self._delays and self._delays.function
        shared = self._share(parts, feeds)
        made = program.Program(parts, number, shared, repeat.token, pause.token if pause else None)
        self._add(made.graph_def, library_of(graph_def), made.shared_inputs)
        names = {node.name: made.name_of(node) for node in parts.graph}
        fed = {tensor: self._snapshot.fed_as(tensor) for tensor in feeds}
        readings = [n for m in made.meters for n in (m.launched, *m.to_card, *m.to_host)]
        return _Plan(
            number,
            {tensor: session.tensor(f"{names[n]}:0") for tensor, n in fed.items() if n in names},
            [session.tensor(f"{names[pruning.fetched_as(t, i)]}:0") for i, t in enumerate(fetches)],
            [session.op(name) for name in (*(names[target] for target in targets), *made.ends)],
            waits,
            _placement(parts),
            made.meters,
            {name: session.tensor(f"{name}:0") for name in readings},
            made.loop,
        )

    def _share(self, parts: Partition, feeds: frozenset[str]) -> list[nodes.Node]:
        """Builds once the host ops whose kernels may hold state: tables, iterators, generators."""
        found, graph_def = [], tf.GraphDef()
        for node in parts.graph:
            if node.is_stateful and node not in parts.cluster_of and node.op != nodes.FETCH:
                is_dataset = nodes.VARIANT in node.output_types
                definitions = None if is_dataset else self._snapshot.fixed_inputs(node.name, feeds)
                if definitions is not None:
                    found.append(node)
                    if node.name not in self._shared:
                        graph_def.node.extend(program.shared(definitions))
        if graph_def.node:
            self._add(graph_def, self._snapshot.library, set())
            self._shared.update(node.name for node in found)
        return found

    def _add(self, graph_def: tf.GraphDef, library: Mapping[str, Any], earlier: set[str]) -> None:
        called = nodes.called_from(graph_def.node, library)
        new = {f.signature.name: f for f in called if f.signature.name not in self._functions}
        graph_def.library.function.extend(new.values())
        graph_def.versions.CopyFrom(self._snapshot.versions)
        self._session.add(graph_def, earlier)
        self._functions.update(new)


def _without_plug_in(config: tf.ConfigProto) -> tf.ConfigProto:
    result = copy.deepcopy(config)
    entries = result.graph_options.rewrite_options.custom_optimizers
    for index in reversed(range(len(entries))):
        if entries[index].name == plugin.ENTRY:
            del entries[index]
    return result


def _for_programs(config: tf.ConfigProto) -> tf.ConfigProto:
    """An optimizer would move ops past the gates. Placing one run at a time keeps growth cheap."""
    result = copy.deepcopy(config)
    options = result.graph_options
    options.rewrite_options.disable_meta_optimizer = True
    options.optimizer_options.CopyFrom(tf.OptimizerOptions(opt_level=tf.OptimizerOptions.L0))
    options.place_pruned_graph = True
    pools = result.session_inter_op_thread_pool
    for pool in pools or [pools.add()]:
        pool.num_threads, pool.global_name = _THREADS, "emulated_card"
    return result


def _placement(parts: Partition) -> report.Run:
    clusters = tuple({node.name: node.op for node in each.members} for each in parts.clusters)
    on_host = [node for node in parts.graph if node not in parts.cluster_of]
    return report.Run(clusters, {node.name: node.op for node in on_host if node.op != nodes.FETCH})


def _measured(plan: _Plan, readings: Mapping[str, Any]) -> report.Run:
    launched = [meter for meter in plan.meters if readings[meter.launched] != program.NOT_RUN]

    def total(sizes: Mapping[str, int]) -> int:
        return sum(max(int(readings[name]), 0) * size for name, size in sizes.items())

    return dataclasses.replace(
        plan.placement,
        launches=len(launched),
        bytes_to_card=sum(total(meter.to_card) for meter in launched),
        bytes_to_host=sum(total(meter.to_host) for meter in launched),
    )


def _summary(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
