"""Measures the RAM that a key takes, as the growth of a process's resident memory."""

from __future__ import annotations

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Iterator

from mx_rec.compat import tf
from tools import bench_storage, contenders, usage

DIM = 64
KEYS = 2_500_000  # With few, the huge pages in which a table grows would show.
RECORDS = {
    "float32, Adagrad": ("float32", "adagrad"),
    "bfloat16, row-wise Adagrad": ("bfloat16", "rowwise_adagrad"),
}


@dataclass(frozen=True)
class Footprint:
    """Bytes for each key after the first quarter, and for each key with all buffers shared out."""

    case: str
    keys: int
    bytes_a_key: float
    with_buffers: float


def footprints(keys: int = KEYS) -> Iterator[Footprint]:
    """Each has a new process, whose heap has no freed memory to hide a table in."""
    tiers = {
        "all cached": {"device_vocabulary_size": keys},
        "DDR, a tenth cached": {"device_vocabulary_size": keys // 10, "host_vocabulary_size": keys},
    }
    for record, (dtype, optimizer) in RECORDS.items():
        for tier, sizes in tiers.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(_fill, keys, dtype, optimizer, sizes).result()
            yield Footprint(f"dim {DIM}, {record}, {tier}", keys, *figures)


def _fill(keys: int, dtype: str, optimizer: str, sizes: dict[str, int]) -> tuple[float, float]:
    contenders.quieten()
    make_optimizer = functools.partial(contenders.our_optimizer, optimizer)
    tf.Session().close()  # What TensorFlow needs for any session is not the table's.
    resident = [usage.resident_bytes()]
    trainer = bench_storage.Trainer(
        DIM, keys, make_optimizer, value_dtype=tf.as_dtype(dtype), **sizes
    )
    with trainer.session:
        for start, stop in ((0, keys // 4), (keys // 4, keys)):
            trainer.train(trainer.in_order(start, stop))
            resident.append(usage.resident_bytes())
        if trainer.table.size() != keys:
            raise SystemExit(f"The table has {trainer.table.size()} of its {keys} keys.")
    empty, quarter, full = resident
    return (full - quarter) / (keys - keys // 4), (full - empty) / keys
