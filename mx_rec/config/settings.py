"""What `init` holds. A table reads them when it is created, and the rewrite when it runs."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Iterable

from mx_rec.config import arguments
from mx_rec.constants.constants import ASCEND_GLOBAL_HASHTABLE_COLLECTION

NO_CAP = -1
MOST_INCREMENTS = 1000
BACKENDS = ("auto", "cpu", "gpu", "ascend")


@dataclass(frozen=True)
class Settings:
    """See `init` in docs/api.md."""

    max_steps: int = NO_CAP
    eval_steps: int = NO_CAP
    use_dynamic: bool = True
    use_dynamic_expansion: bool = False
    backend: str = "auto"
    device: str | None = None
    swap: str = "auto"
    use_shm_swap: bool | None = None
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
    exchange_dtype: str = "float32"
    peer_timeout_seconds: float = 300.0

    def __post_init__(self) -> None:
        for name, (check, *limits) in _CHECKS.items():
            value = getattr(self, name)
            if value is not None or getattr(Settings, name) is not None:
                object.__setattr__(self, name, check(f"init's {name}", value, *limits))


def _cpus(what: str, cpus: Iterable[int]) -> tuple[int, ...]:
    allowed = os.sched_getaffinity(0)
    listed = list(cpus) if isinstance(cpus, Iterable) else []
    if not listed or any(cpu not in allowed for cpu in listed):
        raise ValueError(
            f"{what} must list some of the CPUs that this process may use, {sorted(allowed)}, "
            f"and is {cpus!r}."
        )
    return tuple(sorted({int(cpu) for cpu in listed}))


def _exchange_dtype(what: str, dtype: Any) -> str:
    name = arguments.dtype_name(dtype)
    if isinstance(name, str) and name == "float16":
        raise ValueError(
            f"{what} cannot be float16, in which small gradients vanish and large ones overflow. "
            "Use tf.bfloat16, which is as small and has the range of float32."
        )
    return arguments.choice(what, name, ("float32", "bfloat16"))


_CHECKS: dict[str, tuple[Any, ...]] = {  # Each setting's check, and what else that takes.
    "max_steps": (arguments.integer, NO_CAP),
    "eval_steps": (arguments.integer, NO_CAP),
    "use_dynamic": (arguments.flag,),
    "use_dynamic_expansion": (arguments.flag,),
    "backend": (arguments.choice, BACKENDS),
    "device": (arguments.device,),
    "swap": (arguments.choice, ("auto", "staged", "in_step")),
    "use_shm_swap": (arguments.flag,),
    "preallocate": (arguments.flag,),
    "incremental_saves": (arguments.integer, 0, MOST_INCREMENTS),
    "is_incremental_checkpoint": (arguments.flag,),
    "save_checkpoint_due_time": (arguments.positive,),
    "save_delta_checkpoints_secs": (arguments.positive,),
    "restore_model_version": (arguments.integer, 0),
    "engine_threads": (arguments.integer, 0, 1024),
    "prepare_threads": (arguments.integer, 1, 1024),
    "pipeline_threads": (arguments.integer, 0, 1024),
    "prefetch_batches": (arguments.integer, 0, 2**20),
    "pipeline_cpus": (_cpus,),
    "engine_cpus": (_cpus,),
    "sync_mode": (arguments.choice, ("sync", "half_async", "async", "geo")),
    "sync_every_steps": (arguments.integer, 1),
    "gradient_queue_size": (arguments.integer, 1, 2**20),
    "gradient_merge": (arguments.choice, ("sum", "mean")),
    "exchange_dtype": (_exchange_dtype,),
    "peer_timeout_seconds": (arguments.positive,),
}


@dataclass
class Assigned:
    """What programs assign through ConfigInitializer."""

    if_load: bool = False
    table_collection: str = ASCEND_GLOBAL_HASHTABLE_COLLECTION


_current = Settings()
assigned = Assigned()


def current() -> Settings:
    return _current


def replace(settings: Settings) -> None:
    global _current
    _current = settings
