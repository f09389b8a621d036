"""Messages between ranks. The only module that calls MPI."""

from __future__ import annotations

import collections
import pickle
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import numpy as np

from mx_rec.distributed.ranks import get_rank_id, get_rank_size
from mx_rec.native import engine

_HEADER_TAG = 0
_PARCEL_TAGS = 32767  # The least that MPI promises.
_MOST_INLINE_BYTES = 1024
_ALIGNMENT = 64  # TensorFlow takes such an array from py_func without a copy.


@dataclass(frozen=True)
class Parcel:
    """An array that waits at its sender, until the receiver knows where to put it."""

    sender: int
    tag: int
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(eq=False)
class Message:
    sender: int
    kind: str
    body: Any
    arrays: list[Any]  # Arrays, and also Parcels if it was sent with `on_demand`.
    is_whole: bool = True


def aligned_empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    size = np.dtype(dtype).itemsize
    for length in shape:
        size *= int(length)
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.__array_interface__["data"][0] % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _start_mpi(timeout_seconds: float) -> tuple[Any, Any]:
    rank, size = get_rank_id(), get_rank_size()
    watchdog = engine.Watchdog(
        timeout_seconds,
        f"mx_rec: rank {rank} waited {timeout_seconds:g} s for the other ranks to start, and ends "
        "the job. Every rank must create a table or a collective; if one is only slow, raise "
        "init's peer_timeout_seconds.",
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
        return MPI, world.Dup()
    finally:
        watchdog.cancel()


class Wire:
    """Nothing blocks, and each sender's messages arrive in order. For one thread at a time.

    A message is a pickled header, which has the small arrays in it, and then the large arrays.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self._mpi, self._ranks = _start_mpi(timeout_seconds)
        self.rank, self.size = self._ranks.rank, self._ranks.size
        self.bytes_sent = self.bytes_received = 0
        self._status = self._mpi.Status()
        self._parcels_sent = [0] * self.size
        self._transfers: list[tuple[list[Any], Callable[[], None] | None, object]] = []
        self._arriving: dict[int, collections.deque[Message]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._transfers)

    def send(
        self, peer: int, kind: str, body: Any, arrays: Sequence[np.ndarray], on_demand: bool
    ) -> None:
        """The caller must not change `arrays` afterwards."""
        listed: list[Any] = []
        buffers = []
        for array in map(np.ascontiguousarray, arrays):
            if array.nbytes <= _MOST_INLINE_BYTES:
                listed.append((array.shape, array.dtype.str, array.tobytes()))
                continue
            tag = 1 + self._parcels_sent[peer] % _PARCEL_TAGS
            self._parcels_sent[peer] += 1
            listed.append((array.shape, array.dtype.str, tag))
            buffers.append((_bytes_of(array), tag))
        header = pickle.dumps((kind, body, listed, on_demand), 4)
        buffers.insert(0, (np.frombuffer(header, np.uint8), _HEADER_TAG))
        requests = [self._ranks.Isend([data, self._mpi.BYTE], peer, tag) for data, tag in buffers]
        self.bytes_sent += sum(data.size for data, _ in buffers)
        self._transfers.append((requests, None, buffers))

    def receive(
        self, parcels: Sequence[tuple[Parcel, np.ndarray]], then: Callable[[], None] | None
    ) -> None:
        """Fills each contiguous array from its parcel."""
        requests = [
            self._ranks.Irecv([_bytes_of(into), self._mpi.BYTE], parcel.sender, parcel.tag)
            for parcel, into in parcels
        ]
        self.bytes_received += sum(into.nbytes for _, into in parcels)
        self._transfers.append((requests, then, parcels))

    def poll(self) -> list[Message]:
        """Moves the transfers on, and gives the messages that have arrived."""
        while True:
            matched = self._ranks.Improbe(self._mpi.ANY_SOURCE, _HEADER_TAG, self._status)
            if matched is None:
                break
            header = bytearray(self._status.Get_count(self._mpi.BYTE))
            matched.Recv([header, self._mpi.BYTE])
            self._open(self._status.source, header)
        transfers, self._transfers = self._transfers, []
        for transfer in transfers:
            requests, then, _ = transfer
            if not self._mpi.Request.Testall(requests):
                self._transfers.append(transfer)
            elif then is not None:
                then()
        arrived = []
        for sender, waiting in list(self._arriving.items()):
            while waiting and waiting[0].is_whole:
                arrived.append(waiting.popleft())
            if not waiting:
                del self._arriving[sender]
        return arrived

    def _open(self, sender: int, header: bytearray) -> None:
        self.bytes_received += len(header)
        kind, body, listed, on_demand = pickle.loads(header)
        message, parcels = Message(sender, kind, body, []), []
        for shape, dtype, content in listed:
            if isinstance(content, bytes):
                message.arrays.append(np.frombuffer(content, dtype).reshape(shape))
                continue
            parcel = Parcel(sender, content, shape, np.dtype(dtype))
            message.arrays.append(parcel if on_demand else aligned_empty(shape, dtype))
            parcels.append((parcel, message.arrays[-1]))
        if parcels and not on_demand:
            message.is_whole = False
            self.receive(parcels, lambda: setattr(message, "is_whole", True))
        self._arriving.setdefault(sender, collections.deque()).append(message)
