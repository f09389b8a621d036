"""`init`, and Rec SDK's view of the settings and the default graph."""

from __future__ import annotations

from typing import Any, Iterable

from mx_rec.compat import tf
from mx_rec.constants.constants import EVAL_CHANNEL_ID, TRAIN_CHANNEL_ID
from mx_rec.core import arguments, graph_state, settings
from mx_rec.core.settings import NO_CAP, Settings

__all__ = ["ConfigInitializer", "init", "terminate_config_initializer"]


def init(
    max_steps: int = NO_CAP,
    train_steps: int = NO_CAP,
    eval_steps: int = NO_CAP,
    save_steps: int = NO_CAP,
    use_dynamic: bool = True,
    use_dynamic_expansion: bool = False,
    *,
    backend: str = Settings.backend,
    device: str | None = None,
    incremental_saves: int = Settings.incremental_saves,
    engine_threads: int = Settings.engine_threads,
    prepare_threads: int = Settings.prepare_threads,
    pipeline_threads: int = Settings.pipeline_threads,
    prefetch_batches: int = Settings.prefetch_batches,
    pipeline_cpus: Iterable[int] | None = None,
    engine_cpus: Iterable[int] | None = None,
    sync_mode: str = Settings.sync_mode,
    sync_every_steps: int = Settings.sync_every_steps,
    gradient_queue_size: int = Settings.gradient_queue_size,
    gradient_merge: str = Settings.gradient_merge,
    peer_timeout_seconds: float = Settings.peer_timeout_seconds,
    use_mpi: bool | None = None,
    use_hot: bool | None = None,
    use_shm_swap: bool | None = None,
) -> None:
    """Replaces the settings, for the tables and rewrites that follow. See docs/api.md."""
    chosen = Settings(
        max_steps=max_steps,
        eval_steps=eval_steps,
        use_dynamic=use_dynamic,
        use_dynamic_expansion=use_dynamic_expansion,
        backend=backend,
        device=device,
        incremental_saves=incremental_saves,
        engine_threads=engine_threads,
        prepare_threads=prepare_threads,
        pipeline_threads=pipeline_threads,
        prefetch_batches=prefetch_batches,
        pipeline_cpus=settings.cpu_list("pipeline_cpus", pipeline_cpus),
        engine_cpus=settings.cpu_list("engine_cpus", engine_cpus),
        sync_mode=sync_mode,
        sync_every_steps=sync_every_steps,
        gradient_queue_size=gradient_queue_size,
        gradient_merge=gradient_merge,
        peer_timeout_seconds=peer_timeout_seconds,
    )
    arguments.without_meaning(
        "init",
        {
            "train_steps": arguments.integer("init's train_steps", train_steps, NO_CAP) != NO_CAP,
            "save_steps": arguments.integer("init's save_steps", save_steps, NO_CAP) != NO_CAP,
            "use_mpi": use_mpi is not None,
            "use_hot": use_hot is not None,
            "use_shm_swap": use_shm_swap is not None,
        },
    )
    settings.install(chosen)


def terminate_config_initializer() -> None:
    """Returns to the default settings. Tables are freed with their sessions."""
    settings.reset()


class _OptimizerConfig:
    """One for each graph, since an optimizer keeps its graph alive."""

    optimizer_instance: tf.train.Optimizer | None = None


class _TrainParamsConfig:
    def get_initializer(self, is_training: bool) -> tf.Operation | None:
        return graph_state.of().initializers.get(bool(is_training))

    def get_target_batch(self, is_training: bool) -> Any:
        find = graph_state.of().target_batches.get(bool(is_training))
        return None if find is None else find()

    def get_training_mode_channel_id(self, is_training: bool) -> int | None:
        if not any(group.is_train == bool(is_training) for group in graph_state.of().groups):
            return None
        return TRAIN_CHANNEL_ID if is_training else EVAL_CHANNEL_ID

    @property
    def ascend_global_hashtable_collection(self) -> str:
        """The collection that new tables' variables join."""
        return settings.assigned.table_collection

    @ascend_global_hashtable_collection.setter
    def ascend_global_hashtable_collection(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"A collection's name must be a string, not {name!r}.")
        settings.assigned.table_collection = name


class ConfigInitializer:
    """A view, which holds nothing itself."""

    train_params_config = _TrainParamsConfig()

    @staticmethod
    def get_instance() -> ConfigInitializer:
        return _VIEW

    @property
    def use_dynamic_expansion(self) -> bool:
        return bool(settings.current().use_dynamic_expansion)

    @property
    def use_static(self) -> bool:
        return not settings.current().use_dynamic

    @property
    def if_load(self) -> bool:
        """For the program's own use: a restore needs no notice."""
        return settings.assigned.if_load

    @if_load.setter
    def if_load(self, value: bool) -> None:
        settings.assigned.if_load = arguments.flag("if_load", value)

    @property
    def optimizer_config(self) -> _OptimizerConfig:
        return graph_state.of().attached(_OptimizerConfig)


_VIEW = ConfigInitializer()
