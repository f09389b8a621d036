"""`init`: from a user's arguments to the settings."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Iterable

from mx_rec import mode
from mx_rec.config import arguments, settings
from mx_rec.config.settings import NO_CAP, Settings
from mx_rec.distributed import cards, job
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.log import info_once, logger
from mx_rec.native import engine

# Rec SDK's environment variables that have no effect, each with what serves in its place.
_UNREAD_VARIABLES = {
    "KEY_PROCESS_THREAD_NUM": "init's prepare_threads sets how many threads prepare keys",
    "MAX_UNIQUE_THREAD_NUM": "init's engine_threads sets how many threads the engine has",
    "FAST_UNIQUE": "there is one way to deduplicate keys",
    "HD_CHANNEL_SIZE": "init's prefetch_batches sets how far the input runs ahead",
    "HOT_EMB_UPDATE_STEP": "the cache tracks hot keys in every step",
    "AclTimeout": "init's peer_timeout_seconds sets how long a rank waits",
    "SSD_SAVE_COMPACT_LEVEL": "a checkpoint never holds stale rows",
    "GLOG_stderrthreshold": "MXREC_LOG_LEVEL sets what is logged",
    "RECORD_KEY_COUNT": "counts are kept and saved for a table with an access_threshold",
}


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
    swap: str = Settings.swap,
    use_shm_swap: bool | None = None,
    preallocate: bool = Settings.preallocate,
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
    exchange_dtype: Any = Settings.exchange_dtype,
    peer_timeout_seconds: float = Settings.peer_timeout_seconds,
    use_mpi: bool | None = None,
    use_hot: bool | None = None,
    if_load: bool | None = None,
    use_lccl: bool = False,
    bind_cpu: bool | None = None,
    is_incremental_checkpoint: bool = False,
    save_checkpoint_due_time: float | None = None,
    save_delta_checkpoints_secs: float | None = None,
    restore_model_version: int | None = None,
    recent_key_count_threshold: int = 0,
    **unknown: Any,
) -> None:
    """Replaces all the settings, for the tables and rewrites that follow. Calling it is optional.

    Args:
        max_steps, eval_steps: End the training input, and each evaluation pass, after this many batches.
            -1 is no cap. See docs/rewrite.md#step-caps.
        use_dynamic: `False` asks for docs/accelerators.md#static-shapes.
        use_dynamic_expansion: Tables have no size limit.
        backend: Where caches live: `"auto"`, `"cpu"`, `"gpu"` or `"ascend"`.
        device: The device of a `"gpu"` backend, such as `"GPU:1"`. See docs/accelerators.md#choosing.
        swap: On an accelerator, `"auto"` stages the swaps of each table that allows it, `"staged"`
            refuses a table that does not, and `"in_step"` stages none. See docs/staged-swaps.md.
        use_shm_swap: Staged records go through shared memory. None reads `USE_SHM_SWAP`.
        preallocate: Takes all the RAM of each cache and its slots when they are initialized, so that
            steps that add keys are faster. See docs/performance.md#the-standard-benchmark. Otherwise a
            cache takes RAM as it fills. On an accelerator and on TensorFlow 1.15 it is taken whole.
        incremental_saves: How many saves between two full ones write only what has changed, up to 1,000.
        engine_threads: Threads for one swap, gather or update. 0 takes one a core, up to 8.
        prepare_threads: How many batches are deduplicated at once.
        pipeline_threads: The size of a thread pool for the input pipeline. 0 shares the session's.
        prefetch_batches: The size of the queue between the pipeline and the step. 0 for none.
        pipeline_cpus, engine_cpus: The CPUs of those threads, or None for all. See
            docs/monitoring.md#threads-queue-and-affinity.
        sync_mode: `"sync"`, `"half_async"`, `"async"` or `"geo"`. See docs/distributed.md#sync-modes.
        sync_every_steps: Steps between two barriers of `"half_async"`, or two exchanges of `"geo"`.
        gradient_queue_size: How many steps' gradients a rank may queue in the two async modes.
        gradient_merge: `"sum"` or `"mean"`, of a key's queued gradients or the ranks' `"geo"` changes.
        exchange_dtype: `tf.bfloat16` rounds the rows and gradients that ranks exchange, which halves
            their bytes. See docs/distributed.md#16-bit-exchanges.
        peer_timeout_seconds: How long a rank waits for another before it ends the job.
        if_load: Only sets `ConfigInitializer`'s attribute.
        is_incremental_checkpoint: Rec SDK's switch for docs/checkpoints.md#incremental-saves.
        save_checkpoint_due_time, save_delta_checkpoints_secs: With it, in Rec SDK mode: the seconds
            between two full saves, and from any save to an incremental one.
        restore_model_version: The step that a Saver restores, in place of the one that it is given.
        train_steps, save_steps, use_mpi, use_hot, use_lccl: Rec SDK's. No effect.
        bind_cpu, recent_key_count_threshold: The same.
        **unknown: Refused, except in Rec SDK mode.

    Raises:
        TypeError: An argument is unknown, or has the wrong type.
        ValueError: An argument is out of range.

    Example:
        >>> init(backend="cpu", use_dynamic_expansion=True)
        >>> create_table(tf.int64, 8, "items", tf.zeros_initializer()).capacity() == 2**63 - 1
        True
    """
    arguments.unknown("init", unknown)
    given = locals()
    chosen = Settings(**{field.name: given[field.name] for field in dataclasses.fields(Settings)})
    if chosen.is_incremental_checkpoint and chosen.incremental_saves == 0:
        chosen = dataclasses.replace(chosen, incremental_saves=settings.MOST_INCREMENTS)
    arguments.without_meaning(
        "init",
        {
            "train_steps": arguments.integer("init's train_steps", train_steps, NO_CAP) != NO_CAP,
            "save_steps": arguments.integer("init's save_steps", save_steps, NO_CAP) != NO_CAP,
            "use_mpi": use_mpi is not None,
            "use_hot": use_hot is not None,
            "use_lccl": arguments.flag("init's use_lccl", use_lccl),
            "bind_cpu": bind_cpu is not None and arguments.flag("init's bind_cpu", bind_cpu),
        },
    )
    if chosen.exchange_dtype != "float32" and get_rank_size() == 1:
        info_once("One process exchanges nothing, so init's exchange_dtype rounds nothing.")
    _warn_of_deltas(chosen, recent_key_count_threshold)
    for name, instead in _UNREAD_VARIABLES.items():
        if os.environ.get(name):
            info_once("%s is set for Rec SDK, and has no effect: %s.", name, instead)
    cards.announce(chosen.backend)
    if if_load is not None:
        settings.assigned.if_load = arguments.flag("init's if_load", if_load)
    _install(chosen)


def terminate_config_initializer() -> None:
    """Returns to the default settings. It frees no table: tables are freed with their sessions.

    Example:
        >>> init(use_dynamic_expansion=True)
        >>> terminate_config_initializer()
        >>> create_table(tf.int64, 8, "items", tf.zeros_initializer(), 100).capacity()
        100
    """
    _install(Settings())
    settings.assigned = settings.Assigned()


def _install(chosen: Settings) -> None:
    engine.set_threads(chosen.engine_threads, list(chosen.engine_cpus or ()))
    engine.set_step_to_restore(chosen.restore_model_version)
    job.set_timeout(chosen.peer_timeout_seconds)
    settings.replace(chosen)


def _warn_of_deltas(chosen: Settings, least_count: int) -> None:
    if arguments.integer("init's recent_key_count_threshold", least_count, 0) > 1:
        logger.warning(
            "init's recent_key_count_threshold leaves no key out of a delta, here as in Rec SDK's "
            "source: a job that resumed from it would lose those keys' training."
        )
    if chosen.save_checkpoint_due_time is None and chosen.save_delta_checkpoints_secs is None:
        return
    timers = "init's save_checkpoint_due_time and save_delta_checkpoints_secs"
    if chosen.is_incremental_checkpoint:
        mode.follows_rec_sdk(
            f"Saves are incremental, but {timers} do not time them: Estimator keeps the schedule "
            "in its RunConfig."
        )
    else:
        logger.warning("%s have no effect without is_incremental_checkpoint=True.", timers)
