"""What `init` holds. A table reads them when it is created, and the rewrite when it runs."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Iterable

from mx_rec import backends
from mx_rec.config import arguments
from mx_rec.constants.constants import ASCEND_GLOBAL_HASHTABLE_COLLECTION
from mx_rec.distributed import job
from mx_rec.native import engine

NO_CAP = -1
MOST_INCREMENTS = 1000


@dataclass(frozen=True)
class Settings:
    """See `init` in docs/api.md."""

    max_steps: int = NO_CAP
    eval_steps: int = NO_CAP
    use_dynamic: bool = True
    use_dynamic_expansion: bool = False
    backend: str = "auto"
    device: str | None = None
    preallocate: bool = False
    incremental_saves: int = 0
    is_incremental_checkpoint: bool = False
    save_checkpoint_due_time: float | None = None
    save_delta_checkpoints_secs: float | None = None
    restore_model_version: int | None = None

    engine_threads: int = 0
    prepare_threads: int = 1
    pipeline_threads: int = 0
    prefetch_batches: int = 10
    pipeline_cpus: tuple[int, ...] | None = None
    engine_cpus: tuple[int, ...] | None = None

    sync_mode: str = "sync"
    sync_every_steps: int = 8
    gradient_queue_size: int = 8
    gradient_merge: str = "sum"
    peer_timeout_seconds: float = 300.0

    def __post_init__(self) -> None:
        for name, least, most in (
            ("max_steps", NO_CAP, arguments.INT64_MAX),
            ("eval_steps", NO_CAP, arguments.INT64_MAX),
            ("incremental_saves", 0, MOST_INCREMENTS),
            ("engine_threads", 0, 1024),
            ("prepare_threads", 1, 1024),
            ("pipeline_threads", 0, 1024),
            ("prefetch_batches", 0, 2**20),
            ("sync_every_steps", 1, arguments.INT64_MAX),
            ("gradient_queue_size", 1, 2**20),
        ):
            value = arguments.integer(f"init's {name}", getattr(self, name), least, most)
            object.__setattr__(self, name, value)
        for name in ("use_dynamic", "use_dynamic_expansion", "preallocate"):
            object.__setattr__(self, name, arguments.flag(f"init's {name}", getattr(self, name)))
        for name in ("save_checkpoint_due_time", "save_delta_checkpoints_secs"):
            if getattr(self, name) is not None:
                object.__setattr__(
                    self, name, arguments.positive(f"init's {name}", getattr(self, name))
                )
        if self.restore_model_version is not None:
            step = arguments.integer("init's restore_model_version", self.restore_model_version, 0)
            object.__setattr__(self, "restore_model_version", step)
        arguments.choice("init's backend", self.backend, backends.NAMES)
        if self.device is not None:
            backends.device_name("init's device", self.device)
        arguments.choice("init's sync_mode", self.sync_mode, ("sync", "half_async", "async", "geo"))
        arguments.choice("init's gradient_merge", self.gradient_merge, ("sum", "mean"))
        arguments.positive("init's peer_timeout_seconds", self.peer_timeout_seconds)


def cpu_list(name: str, cpus: Iterable[int] | None) -> tuple[int, ...] | None:
    if cpus is None:
        return None
    allowed = os.sched_getaffinity(0)
    listed = list(cpus) if isinstance(cpus, Iterable) else []
    if not listed or any(cpu not in allowed for cpu in listed):
        raise ValueError(
            f"init's {name} must list some of the CPUs that this process may use, {sorted(allowed)}, "
            f"and is {cpus!r}."
        )
    return tuple(sorted({int(cpu) for cpu in listed}))


@dataclass
class Assigned:
    """What programs assign through ConfigInitializer."""

    if_load: bool = False
    table_collection: str = ASCEND_GLOBAL_HASHTABLE_COLLECTION


_current = Settings()
assigned = Assigned()


def current() -> Settings:
    return _current


def install(settings: Settings) -> None:
    global _current
    engine.set_threads(settings.engine_threads, list(settings.engine_cpus or ()))
    engine.set_step_to_restore(settings.restore_model_version)
    job.set_timeout(settings.peer_timeout_seconds)
    _current = settings


def reset() -> None:
    global assigned
    install(Settings())
    assigned = Assigned()
