"""Messages between ranks. mpi4py starts MPI, and the engine then calls the same library."""

from __future__ import annotations

import pickle
import socket
from dataclasses import dataclass
from typing import Any, NamedTuple, Sequence

import numpy as np

from mx_rec.config.table import VALUE_DTYPES
from mx_rec.distributed.ranks import get_rank_id, get_rank_size
from mx_rec.native import engine


@dataclass(eq=False)
class Message:
    sender: int
    kind: str
    body: Any
    arrays: list[np.ndarray]


def bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class RowFormat(NamedTuple):
    """How float32 rows, or their gradients, travel in a message."""

    dtype: str
    dim: int

    def pack(self, values: np.ndarray) -> np.ndarray:
        if self.dtype == "float32":
            return values
        return engine.narrowed_rows(VALUE_DTYPES.index(self.dtype), values)

    def unpack(self, rows: np.ndarray) -> np.ndarray:
        if self.dtype == "float32":
            return rows
        return engine.widened_rows(VALUE_DTYPES.index(self.dtype), rows, self.dim)


def _start_mpi(timeout_seconds: float) -> tuple[Any, Any, list[str]]:
    """mpi4py's module, a communicator of our own, and each rank's host."""
    rank, size = get_rank_id(), get_rank_size()
    watchdog = engine.Watchdog(
        timeout_seconds,
        f"mx_rec: rank {rank} waited {timeout_seconds:g} s for the other ranks to start, and ends "
        "the job. Every rank must create a table or a collective, and every host must reach this "
        f"one, {socket.gethostname()}; if a rank is only slow, raise init's peer_timeout_seconds.",
    )
    try:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise ImportError(
                f"This process is one of {size} ranks, and mpi4py does not load ({error}). Install "
                "it with pip install 'mx_rec[mpi]', and an MPI library such as pip's mpich."
            ) from error
        if not MPI.Is_initialized():
            MPI.Init_thread(MPI.THREAD_MULTIPLE)
        world = MPI.COMM_WORLD
        if (world.rank, world.size) != (rank, size):
            raise RuntimeError(
                f"The launcher calls this process rank {rank} of {size}, and mpi4py rank "
                f"{world.rank} of {world.size}. Use the mpiexec of the library that mpi4py loads: "
                f"{MPI.get_vendor()[0]}."
            )
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise RuntimeError(
                "mx_rec calls MPI from a thread of its own. Initialize MPI with THREAD_MULTIPLE, "
                "which is mpi4py's default."
            )
        ranks = world.Dup()
        return MPI, ranks, ranks.allgather(socket.gethostname())
    finally:
        watchdog.cancel()


class Wire:
    """Nothing blocks. A sender's messages and exchanges arrive in order. Any thread may send."""

    def __init__(self, timeout_seconds: float) -> None:
        mpi, self._ranks, self.hosts = _start_mpi(timeout_seconds)
        self._world = mpi.COMM_WORLD
        self.rank, self.size = self._ranks.rank, self._ranks.size
        handles = map(mpi._handleof, (self._ranks, mpi.BYTE))
        sizes = map(mpi._sizeof, (mpi.Request, mpi.Status))
        engine.open_wire(self.rank, self.size, mpi.__file__, *handles, mpi.ANY_SOURCE, *sizes)

    def send(self, peer: int, kind: str, body: Any, arrays: Sequence[np.ndarray]) -> None:
        """The caller must not change `arrays` afterwards."""
        layouts = [(array.shape, array.dtype.str) for array in arrays]
        header = pickle.dumps((kind, body, layouts), 4)
        engine.send_message(peer, header, list(map(bytes_of, arrays)))

    def abort(self, seconds: float) -> None:
        """Has the launcher end the job. If the launcher is out of reach, this process ends alone."""
        watchdog = engine.Watchdog(seconds, f"mx_rec: rank {self.rank} cannot reach the launcher.")
        self._world.Abort(1)
        watchdog.cancel()

    def poll(self) -> tuple[list[Message], bool]:
        """Moves the transfers on. Gives the new messages, and whether any exchange has changed."""
        messages, exchanges_changed = engine.poll_wire()
        return [_decoded(*message) for message in messages], exchanges_changed


def _decoded(sender: int, header: bytes, pieces: Sequence[np.ndarray]) -> Message:
    kind, body, layouts = pickle.loads(header)
    arrays = [piece.view(dtype).reshape(shape) for piece, (shape, dtype) in zip(pieces, layouts)]
    return Message(sender, kind, body, arrays)
