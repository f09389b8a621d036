"""What this process takes of memory, and a directory of its disk."""

from __future__ import annotations

import os
from pathlib import Path


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def bytes_under(directory: Path) -> int:
    """The sizes of its files. Hard links count once."""
    sizes = {}
    for folder, _, names in os.walk(directory):
        for name in names:
            try:
                status = os.stat(os.path.join(folder, name))
            except FileNotFoundError:  # Compaction has just removed it.
                continue
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())
