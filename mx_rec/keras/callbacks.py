"""The callbacks that evict, report statistics, and watch for silent faults."""

from __future__ import annotations

from time import monotonic
from typing import Any, Callable, Sequence

from mx_rec.compat import keras_optimizers, tf
from mx_rec.compat.keras import keras
from mx_rec.config import arguments
from mx_rec.config.table import OFF
from mx_rec.embedding.eviction import EvictionSchedule
from mx_rec.embedding.statistics import StatisticsReporter, folder_of_rank
from mx_rec.guard.events import FaultEvent
from mx_rec.guard.policy import FaultPolicy, SpikeRule
from mx_rec.guard.strikes import Strikes
from mx_rec.keras.table import KerasTable
from mx_rec.log import logger
from mx_rec.native import monitor_ops


class _TablesCallback(keras.callbacks.Callback):
    """Finds the model's tables once it is built, which may take its first step."""

    def on_train_begin(self, logs: Any = None) -> None:
        self._counting = (self._optimizers() or [keras_optimizers.inner(self.model.optimizer)])[0]
        self._tables: dict[str, KerasTable] | None = None
        self._find_tables()

    def _find_tables(self) -> None:
        if self._tables is None and self.model.built:
            found = (getattr(weight, "mx_rec_table", None) for weight in self.model.weights)
            self._tables = {}
            for table in dict.fromkeys(filter(None, found)):
                # Layers in different parts of a model may have one name.
                is_taken = table.name in self._tables
                self._tables[f"{table.name}#{len(self._tables)}" if is_taken else table.name] = (
                    table
                )
            self._on_tables(self._tables)

    def _on_tables(self, tables: dict[str, KerasTable]) -> None:
        """Called once in each `fit`."""

    def _optimizers(self) -> list[Any]:
        """Those from `for_tables`. A model with a `train_step` of its own may hold several."""
        held = [self.model.optimizer]
        for name, value in vars(self.model).items():
            # Keras's private lists keep the optimizers of earlier calls of `compile`.
            if isinstance(value, (dict, list, tuple)) and not name.startswith("_"):
                held += value.values() if isinstance(value, dict) else value
            else:
                held.append(value)
        known = [each for each in held if isinstance(each, keras.optimizers.Optimizer)]
        inner = dict.fromkeys(map(keras_optimizers.inner, known))
        return [each for each in inner if isinstance(each, keras_optimizers.Delegating)]

    def _step(self) -> int:
        return int(self._counting.iterations.numpy())


class EvictCallback(_TablesCallback):
    """Drops the keys that are older than their layer's `eviction_threshold`, as `EvictHook` does.

    The schedule is saved with the table, so the seconds count across `fit` calls and restarts, the
    time between them included. See docs/monitoring.md#keras-callbacks.

    Args:
        evict_time_interval: It fires after this many seconds.
        evict_step_interval: It also fires at multiples of this many of the optimizer's iterations.

    Raises:
        ValueError: An interval is not above 0.

    Example:
        >>> import keras
        >>> key, time = keras.Input([], dtype="int64"), keras.Input([], dtype="int64")
        >>> items = Embedding(1, name="items", eviction_threshold=60)
        >>> model = keras.Model([key, time], items(key, timestamps=time))
        >>> model.compile(for_tables("sgd"), "mse")
        >>> inputs = [np.array([7, 8]), np.array([1000, 1060])]
        >>> evict = EvictCallback(evict_step_interval=2)
        >>> _ = model.fit(inputs, np.ones(2), batch_size=1, shuffle=False, callbacks=[evict], verbose=0)
        >>> items.table.size(), items.table.stats()["evicted"]
        (1, 1)
    """

    def __init__(
        self, evict_time_interval: float = 86400, evict_step_interval: int | None = None
    ) -> None:
        super().__init__()
        self._schedule = EvictionSchedule(evict_time_interval, evict_step_interval, monotonic)

    def on_train_begin(self, logs: Any = None) -> None:
        self._schedule.follow({})
        super().on_train_begin(logs)
        self._first_step = self._step()

    def _on_tables(self, tables: dict[str, KerasTable]) -> None:
        self._evicting = {k: t for k, t in tables.items() if t.config.eviction_threshold != OFF}
        if not self._evicting:
            logger.warning("EvictCallback has nothing to do: no layer has an eviction_threshold.")
        self._schedule.follow(
            {k: t.handle_variable.opened.number for k, t in self._evicting.items()}
        )

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._schedule.before_step(self._step, self._evict)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._tables is None:
            self._find_tables()
            self._schedule.before_step(lambda: self._first_step, self._evict)
        self._schedule.after_step(self._step, self._evict)

    def _evict(self, names: Sequence[str]) -> dict[str, int]:
        return {name: int(self._evicting[name].evict()) for name in names}


class StatisticsCallback(_TablesCallback):
    """Logs a line for each table, as `StatisticsHook` does: its size, hit rates and recent counts.

    Args:
        every_n_steps: The optimizer's iterations between two reports. The end of `fit` brings one more.
        output_dir: Where to write each figure of `table.stats()` and each tier's hit rate for
            TensorBoard, as `mx_rec/<table>/<figure>`. Ranks above 0 write to `rank-<n>` in it.

    Example:
        >>> import keras
        >>> model = keras.Sequential([keras.Input([], dtype="int64"), Embedding(1, name="items")])
        >>> model.compile(for_tables("sgd"), "mse")
        >>> callbacks = [StatisticsCallback(10, "logs")]  # Step 1, table 'items': 3 keys; cache 3 ...
        >>> _ = model.fit(np.arange(3), np.ones(3), callbacks=callbacks, verbose=0)
    """

    def __init__(self, every_n_steps: int = 100, output_dir: Any = None) -> None:
        super().__init__()
        self._interval = arguments.integer("every_n_steps", every_n_steps, 1)
        self._output_dir = output_dir
        if output_dir is not None:
            self._output_dir = arguments.directory("output_dir", output_dir)
        self._reporter = StatisticsReporter()
        self._writer: Any = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._reported: int | None = None
        if self._output_dir is not None and self._writer is None:
            self._writer = tf.compat.v2.summary.create_file_writer(folder_of_rank(self._output_dir))
        super().on_train_begin(logs)

    def _on_tables(self, tables: dict[str, KerasTable]) -> None:
        if not tables:
            logger.warning("StatisticsCallback has nothing to report: the model has no table.")

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._reported is None:  # Not earlier, as another callback may restore a checkpoint.
            self._reported = self._step()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._find_tables()
        self._report_after(self._interval)

    def on_train_end(self, logs: Any = None) -> None:
        self._report_after(1)
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _report_after(self, steps: int) -> None:
        step = self._step()
        if self._reported is None or step - self._reported < steps:
            return
        self._reported = step
        stats = {name: table.stats() for name, table in (self._tables or {}).items()}
        figures = self._reporter.report(step, stats)
        if self._writer is not None:
            with self._writer.as_default(), tf.compat.v2.summary.record_if(True):
                for tag, value in figures.items():
                    # tf.summary.scalar needs the tensorboard package, which is optional.
                    event = tf.Summary(value=[tf.Summary.Value(tag=tag, simple_value=value)])
                    tf.compat.v2.summary.experimental.write_raw_pb(event.SerializeToString(), step)
            self._writer.flush()


class SilentFaultCallback(_TablesCallback):
    """Watches gradients for values that no healthy step gives, as `SilentFaultHook` does.

    It sees the gradients that the model's optimizers get, unscaled, and not those of a step that a
    loss scaler skips. It verifies no checksums. See docs/monitoring.md#keras-callbacks.

    Args:
        action: "log" only logs an event. "refuse_checkpoint" also makes saves of the tables fail
            after one. "stop" does that too, and raises `mx_rec.monitor.SilentFaultError` from `fit`.
        sample_interval: It watches every table, and every n-th dense weight.
        decay, warmup_samples, threshold, jump_threshold, outlier_ratio: As in `SilentFaultHook`.
        strike_minutes, strike_limit, strike_window_minutes, clock: The same.

    Attributes:
        events: The `FaultEvent`s of all ranks: the first and the last 5,000.

    Raises:
        TypeError: From `fit`, if no optimizer of the model has been through `for_tables`.

    Example:
        >>> import keras
        >>> model = keras.Sequential([keras.Input([], dtype="int64"), Embedding(1, name="items")])
        >>> model.compile(for_tables("sgd"), "mse")
        >>> guard = SilentFaultCallback("stop")
        >>> _ = model.fit(np.arange(3), np.ones(3), callbacks=[guard], verbose=0)
        >>> guard.watched, guard.events
        (['items'], [])
    """

    def __init__(
        self,
        action: str = "log",
        *,
        sample_interval: int = 3,
        decay: float = 0.99,
        warmup_samples: int = 10,
        threshold: float = 1e6,
        jump_threshold: float = 1e6,
        outlier_ratio: float = 100.0,
        strike_minutes: float = 5.0,
        strike_limit: int = 3,
        strike_window_minutes: float = 480.0,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        super().__init__()
        spikes = SpikeRule(decay, warmup_samples, threshold, jump_threshold, outlier_ratio)
        strikes = Strikes.parse(strike_minutes, strike_limit, strike_window_minutes)
        self._policy = FaultPolicy(action, sample_interval, spikes, strikes, clock)
        self.events: list[FaultEvent] = self._policy.events
        self._watcher: _Watcher | None = None

    @property
    def strikes(self) -> int:
        """How many there have been, over all ranks."""
        return self._policy.strikes.total

    @property
    def watched(self) -> list[str]:
        """The tables and weights whose gradients it watches."""
        return self._policy.watched

    def clear(self) -> None:
        """Accepts this rank's state, so that it can be saved, and restarts the averages."""
        self._policy.clear()

    def on_train_begin(self, logs: Any = None) -> None:
        updaters = [optimizer.mx_rec_delegate for optimizer in self._optimizers()]
        if not updaters:
            optimizer = keras_optimizers.inner(self.model.optimizer)
            raise TypeError(
                f"SilentFaultCallback cannot see the gradients of {type(optimizer).__name__} as it "
                "is. Pass it through for_tables before compiling the model."
            )
        if self._watcher is None or any(each.watch is not self._watcher for each in updaters):
            self._watcher = _Watcher(self._policy)
            for updater in updaters:
                updater.watch = self._watcher
            self.model.make_train_function(force=True)
        super().on_train_begin(logs)

    def _on_tables(self, tables: dict[str, KerasTable]) -> None:
        for table in tables.values() if self._policy.refuses_saves else ():
            self._policy.guard.protect(table.config.id)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._find_tables()
        self._policy.check(self._step)

    def on_train_end(self, logs: Any = None) -> None:
        self._policy.guard.rest()
        self._policy.check(self._step)


class _Watcher:
    """Puts a new guard's ops into an optimizer's steps."""

    def __init__(self, policy: FaultPolicy) -> None:
        self._guard, self._interval = policy.new_guard(), policy.sample_interval
        self._channels: list[tuple[str, str]] = []
        self._numbers: dict[int, int] = {}  # Of the channels, by the weights' ids.
        policy.follow(self._guard, self._channels)

    def __call__(self, optimizer: Any, pairs: Sequence[tuple[Any, Any]]) -> None:
        given = [pair for pair in pairs if pair[0] is not None]
        tables = [pair for pair in given if hasattr(pair[1], "mx_rec_table")]
        dense = [pair for pair in given if not hasattr(pair[1], "mx_rec_table")]
        scale = getattr(optimizer, "loss_scale_factor", None) or 1.0
        for gradient, weight in [*tables, *dense[:: self._interval]]:
            values = tf.cast(getattr(gradient, "values", gradient), tf.float32)
            if not hasattr(weight, "mx_rec_table"):  # It may be on an accelerator.
                values = monitor_ops.largest_magnitude(values)
            with tf.device("CPU:0"):
                channel = tf.constant([self._guard.id, self._channel_of(weight)], tf.int64)
                monitor_ops.watch_gradient(
                    channel, values, tf.cast(scale, tf.float32), tf.constant(True)
                )

    def _channel_of(self, weight: Any) -> int:
        if id(weight) not in self._numbers:
            table = getattr(weight, "mx_rec_table", None)
            name = table.name if table else getattr(weight, "path", weight.name).partition(":")[0]
            self._channels.append(("gradient", name))
            self._numbers[id(weight)] = self._guard.add_channel("gradient", name)
        return self._numbers[id(weight)]
