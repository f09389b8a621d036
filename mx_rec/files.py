"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import secrets
from pathlib import Path
from typing import BinaryIO, Iterator


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A hidden file to fill, which replaces `path` if the block ends well."""
    work = path.with_name(f".incomplete-{secrets.token_hex(8)}")
    try:
        with work.open("xb") as file:
            yield file
        work.replace(path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            work.unlink()
