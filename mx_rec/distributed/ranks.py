"""This process's place in the job, as its launcher tells it."""

from __future__ import annotations

import os


def _from_launcher(names: tuple[str, ...], default: int) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), default)


def get_rank_id() -> int:
    return _from_launcher(("OMPI_COMM_WORLD_RANK", "PMI_RANK"), 0)


def get_rank_size() -> int:
    return _from_launcher(("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"), 1)


def get_local_rank_size() -> int:
    return _from_launcher(("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"), 1)


def get_device_id() -> int:
    return _from_launcher(
        ("ASCEND_DEVICE_ID", "DEVICE_ID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"), 0
    )
