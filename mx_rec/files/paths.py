"""A path with a scheme, which `pathlib` would mangle."""

from __future__ import annotations

import fnmatch
import io
import posixpath
from pathlib import PurePosixPath
from typing import BinaryIO, Iterator, cast

from mx_rec.files import remote


class RemotePath:
    """The part of `pathlib.Path` that every file system can serve. Write with `atomic_write`."""

    def __init__(self, text: str) -> None:
        self._scheme, rest = remote.split(text)
        host, _, inside = rest.partition("/")
        self._root = f"{self._scheme}://{host}"
        self._inside = PurePosixPath(posixpath.normpath(f"/{inside.lstrip('/')}"))
        remote.load_client(self._scheme)

    def _at(self, inside: PurePosixPath) -> RemotePath:
        return RemotePath(f"{self._root}{inside}")

    def __str__(self) -> str:
        return f"{self._root}{self._inside}" if self._inside.name else self._root

    __fspath__ = __str__

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and str(self) == str(other)

    def __lt__(self, other: object) -> bool:
        return str(self) < str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> RemotePath:
        return self._at(self._inside / name)

    @property
    def name(self) -> str:
        return self._inside.name

    @property
    def suffix(self) -> str:
        return self._inside.suffix

    @property
    def stem(self) -> str:
        return self._inside.stem

    @property
    def parent(self) -> RemotePath:
        return self._at(self._inside.parent)

    @property
    def parents(self) -> list[RemotePath]:
        return list(map(self._at, self._inside.parents))

    def with_name(self, name: str) -> RemotePath:
        return self._at(self._inside.with_name(name))

    def with_suffix(self, suffix: str) -> RemotePath:
        return self._at(self._inside.with_suffix(suffix))

    def resolve(self) -> RemotePath:
        return self

    absolute = resolve

    def stat(self) -> remote.Status:
        return remote.existing(str(self))

    def exists(self) -> bool:
        return remote.status(str(self)) is not None

    def is_dir(self) -> bool:
        found = remote.status(str(self))
        return found is not None and found.is_directory

    def is_file(self) -> bool:
        found = remote.status(str(self))
        return found is not None and not found.is_directory

    def iterdir(self) -> Iterator[RemotePath]:
        return (self / name for name in remote.names_in(str(self)))

    def glob(self, pattern: str) -> Iterator[RemotePath]:
        """With no `**`."""
        first, _, rest = pattern.partition("/")
        for entry in self.iterdir() if self.is_dir() else ():
            if fnmatch.fnmatchcase(entry.name, first):
                yield from entry.glob(rest) if rest else [entry]

    def open(self, mode: str) -> BinaryIO:
        if mode != "rb":
            raise ValueError(f"'{self}' can be opened only as 'rb'. Write it with atomic_write.")
        return cast(BinaryIO, io.BufferedReader(remote.Reader(str(self))))

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Makes the parents in any case, since an object store has none to ask for."""
        if not exist_ok and self.exists():
            raise FileExistsError(f"'{self}' exists. Choose another path.")
        remote.make_directories(str(self))

    def unlink(self) -> None:
        remote.remove_file(str(self))

    def rmdir(self) -> None:
        remote.remove_directory(str(self))
