"""`init`: from a user's arguments to the settings."""

from __future__ import annotations

from typing import Iterable

from mx_rec.core import arguments, settings
from mx_rec.core.settings import NO_CAP, Settings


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
        preallocate=preallocate,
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
