"""This process's place in the job, as its launcher tells it."""

from __future__ import annotations

import os

# Open MPI's, MPICH's (and so Intel MPI's and srun --mpi=pmi2's), and MVAPICH's.
_RANK = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK")
_SIZE = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
_LOCAL_RANK = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK")
_LOCAL_SIZE = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE")


def _from_launcher(names: tuple[str, ...], least: int) -> int:
    """The first of these variables that is set, or `least`."""
    for name in names:
        text = os.environ.get(name, "").strip()
        if not text:
            continue
        if not (text.isascii() and text.isdigit() and least <= int(text[:11]) < 2**31):
            raise ValueError(
                f"The environment variable {name} is {text!r}, and must be a whole number from "
                f"{least} on. Unset it, or leave it to the launcher."
            )
        return int(text)
    return least


def get_rank_id() -> int:
    rank, size = _from_launcher(_RANK, 0), get_rank_size()
    if rank >= size:
        raise ValueError(
            f"The environment says that this is rank {rank} of {size}. Start the program with "
            f"mpiexec, or unset {', '.join(name for name in _RANK + _SIZE if name in os.environ)}."
        )
    return rank


def get_rank_size() -> int:
    size = _from_launcher(_SIZE, 1)
    if size == 1 and _from_launcher(("PMIX_RANK",), 0) > 0:
        raise ValueError(
            "This process was started by a PMIx launcher that does not tell the number of ranks. "
            "Start the program with mpiexec, or with srun --mpi=pmi2."
        )
    return size


def get_local_rank_size() -> int:
    return _from_launcher(_LOCAL_SIZE, 1)


def get_device_id() -> int:
    return _from_launcher(("ASCEND_DEVICE_ID", "DEVICE_ID", *_LOCAL_RANK), 0)
