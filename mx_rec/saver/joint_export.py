"""Rec SDK's `export_saved_model`: every rank calls it, and it fills the very directory that is given."""

from __future__ import annotations

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any, Callable

import numpy as np

from mx_rec import files
from mx_rec.distributed import job as jobs
from mx_rec.distributed import waiting
from mx_rec.distributed.exchanges import CollectiveKey, Column
from mx_rec.distributed.ranks import get_rank_id, get_rank_size
from mx_rec.distributed.waits import Work
from mx_rec.saver import output

_KEY = CollectiveKey("export", "export_saved_model, which every rank must call under `mx-rec run`")
_REPORT_SECONDS = 0.5


def export(directory: Any, export_into: Callable[[str], bytes]) -> bytes:
    """`export_into` is TensorFlow's: it makes a folder in the directory that it gets, and gives that.

    Of the ranks that name one directory, the first writes it. All return once every export is whole.
    """
    target = files.path_of(directory).absolute()
    if get_rank_size() == 1:
        _write(target, export_into)
        return os.fsencode(directory)
    # Programs clear the directory on every rank just before, so no rank writes until all are here.
    waiting.barrier()
    is_writer = _gathered(str(target)).index(str(target)) == get_rank_id()
    is_done = Event()
    failures: list[str] = []
    with ThreadPoolExecutor(1) as pool:
        reports = pool.submit(_report_until_all_done, is_done, failures)
        try:
            if is_writer:
                _write(target, export_into)
        except BaseException as error:
            failures.append(f"The export failed on rank {get_rank_id()}: {error}")
            raise
        finally:
            is_done.set()
    for failure in reports.result():
        raise RuntimeError(failure)
    return os.fsencode(directory)


def _write(target: files.AnyPath, export_into: Callable[[str], bytes]) -> None:
    if not output.is_vacant(target):
        raise FileExistsError(
            f"'{target}' is not empty. Under `mx-rec run`, as in Rec SDK, an export goes straight into "
            "the directory that is given. Remove it first, or give a new one."
        )
    with output.new_directory(
        target, overwrite=False, markers=["saved_model.pb", "saved_model.pbtxt"], inputs=()
    ) as work:
        exported = Path(os.fsdecode(export_into(str(work))))
        for entry in list(exported.iterdir()):
            entry.rename(work / entry.name)
        exported.rmdir()


def _report_until_all_done(is_done: Event, failures: list[str]) -> list[str]:
    """Gives every rank's failures. The reports keep a long export from looking like a stuck rank."""
    while True:
        states = _gathered(failures if is_done.wait(_REPORT_SECONDS) else None)
        if None not in states:
            return [failure for state in states for failure in state]


def _gathered(value: Any) -> list[Any]:
    def work() -> Work:
        own = np.frombuffer(f"{json.dumps(value)}\n".encode(), np.uint8).copy()
        return (yield jobs.current().exchange(_KEY, [Column(own)]))

    return list(map(json.loads, waiting.complete(work()).arrays[0].tobytes().splitlines()))
