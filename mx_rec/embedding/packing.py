"""A saved table as one run of bytes, for files that cannot have a folder beside them.

See docs/formats.md#packed-table.
"""

from __future__ import annotations

import os
import struct
import zlib
from typing import Any, Iterable, Iterator

from mx_rec.native import engine

MAGIC = b"MXRECTAB"
PIECE_BYTES = 4 * 2**20

_VERSION = 1
_HEADER = struct.Struct("<8sIII")


class PackingError(ValueError):
    """Its text continues a sentence whose subject is the bytes."""


def piece_name(index: int) -> str:
    """Among a layer's entries in a `.keras` or `.weights.h5` file."""
    return f"table_{index:06}"


def packed_size(prefix: str, manifest: bytes) -> int:
    return _HEADER.size + len(manifest) + sum(size for _, size in _files(prefix, manifest))


def pack(prefix: str, manifest: bytes) -> Iterator[bytes]:
    """The table that is saved at `prefix`, in pieces."""
    yield _HEADER.pack(MAGIC, _VERSION, len(manifest), zlib.crc32(manifest)) + manifest
    for path, _ in _files(prefix, manifest):
        with open(path, "rb") as file:
            yield from iter(lambda: file.read(PIECE_BYTES), b"")


def unpack(pieces: Iterable[Any], prefix: str) -> bytes:
    """Writes the row files for `prefix`, and gives the manifest. Pieces are buffers of any size."""
    stream = _Stream(pieces)
    magic, version, length, checksum = _HEADER.unpack(b"".join(stream.take(_HEADER.size)))
    if magic != MAGIC:
        raise PackingError("is not a table that mx_rec packed")
    if version > _VERSION:
        raise PackingError(f"is a table of version {version}, which needs a later mx_rec")
    manifest = b"".join(stream.take(length))
    if zlib.crc32(manifest) != checksum:
        raise PackingError("is damaged: its manifest has the wrong checksum")
    for path, size in _files(prefix, manifest):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.writelines(stream.take(size))
    return manifest


def _files(prefix: str, manifest: bytes) -> list[tuple[bytes, int]]:
    facts = engine.describe_checkpoint(os.fsencode(prefix), manifest)
    return [] if facts is None else facts["files"]


class _Stream:
    def __init__(self, pieces: Iterable[Any]) -> None:
        self._pieces, self._rest = iter(pieces), memoryview(b"")

    def take(self, count: int) -> Iterator[memoryview]:
        while count:
            if not self._rest:
                piece = next(self._pieces, None)
                if piece is None:
                    raise PackingError("is cut short, or is not a table that mx_rec packed")
                self._rest = memoryview(piece)
            taken, self._rest = self._rest[:count], self._rest[count:]
            count -= len(taken)
            yield taken
