"""This process's place in the job, as its launcher tells it."""

from __future__ import annotations

import os
import re

# Open MPI's, MPICH's (and so Intel MPI's and srun --mpi=pmi2's), and MVAPICH's.
_RANK = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK")
_SIZE = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
_LOCAL_RANK = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK")
_LOCAL_SIZE = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE")
_LAUNCHERS = ("Open MPI", "MPICH or another PMI launcher", "MVAPICH")

# Slurm numbers a batch script and an interactive shell as steps from here on.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def whole_number(name: str, text: str | None, least: int = 0) -> int | None:
    """The value of an environment variable, or None if it has none."""
    text = (text or "").strip()
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and least <= int(text[:11]) < 2**32):
        raise ValueError(
            f"The environment variable {name} is {text!r}, and must be a whole number from "
            f"{least} on. Unset it, or leave it to the launcher."
        )
    return int(text)


def _first_of(*names: str, least: int = 0) -> int | None:
    values = (whole_number(name, os.environ.get(name), least) for name in names)
    return next((value for value in values if value is not None), None)


def _srun_tasks() -> int:
    """How many tasks srun started with this one. A batch script has the job's count, and is alone."""
    step = _first_of("SLURM_STEP_ID", "SLURM_STEPID")
    if step is not None and step >= _FIRST_SPECIAL_STEP:
        return 1
    task = _first_of("SLURM_PROCID") or 0
    of_job = ("SLURM_NTASKS", "SLURM_NPROCS") if step is not None or task > 0 else ()
    return _first_of("SLURM_STEP_NUM_TASKS", *of_job, least=1) or task + 1


def _is_by_srun() -> bool:
    """An mpiexec inside a Slurm job starts its own helpers with srun, and tells more itself."""
    if _first_of(*_LOCAL_RANK) is not None:
        return False
    size = _first_of(*_SIZE, least=1)
    return _srun_tasks() > 1 and size in (None, _srun_tasks())


def launcher() -> str | None:
    """What started this process as one of a job's ranks, in words."""
    if _is_by_srun():
        return "Slurm"
    return next((words for name, words in zip(_SIZE, _LAUNCHERS) if os.environ.get(name)), None)


def get_rank_id() -> int:
    """This process's rank, counted from 0. It starts no MPI, and is 0 without a launcher.

    Raises:
        ValueError: The launcher's variables are malformed, or do not tell the ranks apart.

    Example:
        >>> list(range(6))[get_rank_id() :: get_rank_size()]  # This rank's share of the input.
        [0, 1, 2, 3, 4, 5]
    """
    size = get_rank_size()
    rank = _first_of(*_RANK, *(("PMIX_RANK",) if _is_by_srun() else ())) or 0
    if rank >= size:
        raise ValueError(
            f"The environment says that this is rank {rank} of {size}. Start the program with "
            f"mpiexec, or unset {', '.join(name for name in _RANK + _SIZE if name in os.environ)}."
        )
    return rank


def get_rank_size() -> int:
    """How many ranks the job has: 1 without a launcher. It raises as `get_rank_id` does.

    Example:
        >>> get_rank_size()
        1
    """
    size = _first_of(*_SIZE, least=1)
    if size is None and _is_by_srun():
        if _first_of("PMIX_RANK") is None:
            raise ValueError(
                f"srun started {_srun_tasks()} tasks with no PMI, so they cannot find each other, "
                "and each would train alone. Use srun --mpi=pmi2 or --mpi=pmix, or mpiexec. For "
                "tasks that are meant to be independent, set PMI_SIZE=1."
            )
        return _srun_tasks()
    if (size or 1) == 1 and _first_of("PMIX_RANK"):
        raise ValueError(
            "This process was started by a PMIx launcher that does not tell the number of ranks. "
            "Start the program with mpiexec, or with srun --mpi=pmi2."
        )
    if size is None and (_first_of(*_LOCAL_SIZE) or 1) > 1:
        raise ValueError(
            f"The launcher started {_first_of(*_LOCAL_SIZE)} processes on this host and does not "
            "tell their ranks, so each would train alone. Start mpiexec without -pmi-port. For "
            "processes that are meant to be independent, set PMI_SIZE=1."
        )
    return size or 1


def local_rank() -> int | None:
    """This rank's place among those on its host, if the launcher tells it."""
    if get_rank_size() > 1 and _is_by_srun():
        return _from_slurm("SLURM_LOCALID")
    return _first_of(*_LOCAL_RANK)


def get_local_rank_size() -> int:
    """How many ranks run on this host: 1 without a launcher. It raises as `get_rank_id` does.

    Example:
        >>> get_local_rank_size()
        1
    """
    if get_rank_size() == 1 or not _is_by_srun():
        return _first_of(*_LOCAL_SIZE, least=1) or 1
    # "4(x2),3" is four tasks on each of two nodes, and three on the last.
    name = "SLURM_STEP_TASKS_PER_NODE"
    text = (os.environ.get(name) or os.environ.get("SLURM_TASKS_PER_NODE", "")).strip()
    parts = [re.fullmatch(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", part) for part in text.split(",")]
    runs = [(int(part[1]), int(part[2] or 1)) for part in parts if part]
    if len(runs) == len(parts):
        node = _from_slurm("SLURM_NODEID") if len(runs) > 1 else 0
        for tasks, nodes in runs:
            if node < nodes:
                return tasks
            node -= nodes
    raise _unplaced(f"{name} is {text!r}")


def _from_slurm(name: str) -> int:
    value = _first_of(name)
    if value is None:
        raise _unplaced(f"{name} is not set")
    return value


def _unplaced(reason: str) -> ValueError:
    return ValueError(
        f"srun does not tell this rank's place on its host: {reason}. Leave Slurm's variables as "
        "srun sets them, or start the program with mpiexec."
    )
