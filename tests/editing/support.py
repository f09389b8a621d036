"""A directory of checkpoints from real training, and what is on its disk."""

import os
from pathlib import Path

import numpy as np

from mx_rec.util.initialize import init
from tests.checkpoint.helpers import Job
from tests.support.models import zipf_batches

HISTORY = {"access_threshold": 2, "eviction_threshold": 25}
# Keys whose eight bytes are in no file by chance: one that stays, one that is evicted, one that is
# never admitted, and one that comes late.
STAYS, EVICTED, UNADMITTED, LATE = PEOPLE = [0x1122334455667700 + i for i in range(1, 5)]
PREFIXES = [f"run/model-{day}" for day in range(4)]


def train_days(increments=5, **job_arguments):
    """Leaves `PREFIXES`, and the folder of one more that the Saver has deleted."""
    init(incremental_saves=increments)
    job = Job(
        history=HISTORY, saver={"max_to_keep": 4, "save_relative_paths": True}, **job_arguments
    )
    job.train([np.tile(np.arange(300, 700), 2), [STAYS, STAYS]], time=100).save("run/model-first")
    extra = [[EVICTED, EVICTED, UNADMITTED], [STAYS], [LATE, LATE], [STAYS]]
    for day, keys in enumerate(extra):
        job.train([*zipf_batches(2, seed=day), keys], time=100 + 10 * day)
        job.session.run(job.evict)
        job.save("run/model", day)
    job.session.close()


def files_with(data, directory="run"):
    data = data if isinstance(data, bytes) else np.int64(data).tobytes()
    return [path for path, contents in snapshot(directory).items() if data in contents]


def snapshot(directory="."):
    return {
        os.path.relpath(path, directory): path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file()
    }


def listed(*keys, name="keys.txt"):
    Path(name).write_text("".join(f"{key}\n" for key in keys), encoding="utf-8")
    return name


def without(keys, *parts):
    return tuple({key: value for key, value in part.items() if key not in keys} for part in parts)
