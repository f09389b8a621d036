"""A daily job: resumes, trains a day, evicts, deletes a user, and updates a server that is in use."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Iterator

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import flags as shared_flags
import keras
import numpy as np
import ratings
import tensorflow as tf

from mx_rec.keras import Embedding, for_tables
from mx_rec.saver.checkpoint import CheckpointError, open_checkpoint
from mx_rec.saver.editing import edit_checkpoint
from mx_rec.saver.exporting import export_tables
from mx_rec.saver.freeze import freeze
from mx_rec.saver.importing import LAYOUTS
from mx_rec.saver.updates import apply_changes
from mx_rec.util.initialize import init

DAY = 86400
FIRST_DAY = 28  # The first model learns from every day up to this one.
DAYS_TO_EVICT = 14
CLIENTS = 2


class Days:
    """The ratings, with a request to be deleted on each day after the first model's."""

    def __init__(self, log: ratings.Log) -> None:
        self._columns = {name: log[name].astype(np.int64) for name in ("user", "movie", "time")}
        self._columns["liked"] = (log["rating"] >= 8).astype(np.float32)
        self._day = (log["time"] - log["time"][0]) // DAY + 1
        self.last = int(self._day[-1])

    def leaver(self, day: int) -> int:
        """As a stand-in for real requests: the last to rate a movie before that day."""
        return int(self._columns["user"][self._day < day][-1])

    def between(self, first: int, last: int) -> ratings.Log:
        left = [self.leaver(day) for day in range(FIRST_DAY + 1, last)]
        is_kept = ~np.isin(self._columns["user"], left)
        return ratings.take(self._columns, (self._day >= first) & (self._day <= last) & is_kept)


class Trainer:
    """The model, as the latest checkpoint in `run` left it."""

    def __init__(self, run: Path) -> None:
        start = keras.initializers.RandomNormal(stddev=0.01, seed=0)
        options = {"embeddings_initializer": start, "eviction_threshold": DAYS_TO_EVICT * DAY}
        self.users, self.movies = (Embedding(8, name=n, **options) for n in ("users", "movies"))
        score = keras.layers.Dense(1, kernel_initializer="ones", name="score")
        user, movie, time = (keras.Input([], dtype="int64") for _ in range(3))

        def logits(**more: object) -> object:
            rows = [self.users(user, **more), self.movies(movie, **more)]
            return score(keras.layers.Concatenate()([*rows, keras.layers.Multiply()(rows)]))

        self.serving = keras.Model([user, movie], logits())
        self._model = keras.Model([user, movie, time], logits(timestamps=time))
        self._model.compile(
            for_tables(keras.optimizers.Adagrad(0.1)),
            keras.losses.BinaryCrossentropy(from_logits=True, reduction="sum"),
        )
        self._model.optimizer.build(self._model.trainable_variables)
        checkpoint = tf.train.Checkpoint(model=self._model, optimizer=self._model.optimizer)
        self._manager = tf.train.CheckpointManager(checkpoint, run, 3, checkpoint_name="day")
        self._manager.restore_or_initialize()

    def train(self, log: ratings.Log) -> None:
        """And evicts."""
        if len(log["liked"]):
            inputs = [log["user"], log["movie"], log["time"]]
            self._model.fit(inputs, log["liked"], batch_size=64, shuffle=False, verbose=0)
        for layer in (self.users, self.movies):
            layer.table.evict()

    def save(self, day: int) -> None:
        self._manager.save(day)


def latest_day(run: Path) -> int | None:
    latest = tf.train.latest_checkpoint(run)
    return None if latest is None else int(latest.rpartition("-")[2])


def make_first_model(home: Path, days: Days) -> None:
    trainer = Trainer(home / "run")
    if latest_day(home / "run") is None:
        trainer.train(days.between(1, FIRST_DAY))
        trainer.save(FIRST_DAY)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.serving.export(str(home / "export"))
    tables = freeze(home / "export", home / "serving", updatable=True)
    tf.io.gfile.rmtree(home / "export")
    print(f"day {FIRST_DAY}: froze", " and ".join(f"{t.keys} {t.name}" for t in tables))


def changes_of(home: Path, day: int) -> Path:
    """They are exported if they are missing, as they also are after a crash."""
    out = home / "changes" / str(day)
    if not out.exists():
        old, new = (open_checkpoint(home / "run" / f"day-{each}") for each in (day - 1, day))
        done = export_tables(new, out, LAYOUTS["numpy"], since=old)
        for name, table in done.tables.items():
            print(f"  {name}: {table.keys} new or changed, {table.evicted} gone")
    return out


@contextlib.contextmanager
def clients(server: Any, request: list[np.ndarray]) -> Iterator[list[bytes]]:
    """Threads that ask again and again. The block begins once each has had an answer."""
    answers: list[bytes] = []
    have_begun, is_over = threading.Barrier(CLIENTS + 1), threading.Event()

    def ask() -> None:
        try:
            answers.append(server.serve(request).numpy().tobytes())
        finally:
            have_begun.wait()
        while not is_over.is_set():
            answers.append(server.serve(request).numpy().tobytes())

    with ThreadPoolExecutor(CLIENTS) as threads:
        asking = [threads.submit(ask) for _ in range(CLIENTS)]
        try:
            have_begun.wait()
            yield answers
        finally:
            is_over.set()
        for client in asking:
            client.result()


def run_day(home: Path, days: Days, day: int, server: Any) -> None:
    trainer, log, leaver = Trainer(home / "run"), days.between(day, day), days.leaver(day)
    print(f"day {day}: {len(log['liked'])} ratings, and user {leaver} asks to be deleted")
    trainer.train(log)
    trainer.users.table.remove([leaver])
    trainer.save(day)

    recent = days.between(day - DAYS_TO_EVICT - 1, day)
    request = [np.append(recent["user"], leaver), np.append(recent["movie"], 0)]
    directory, before = changes_of(home, day), server.serve(request).numpy()
    with clients(server, request) as answers:
        apply_changes(server, directory)
    after = server.serve(request).numpy()
    mixed = sum(answer not in (before.tobytes(), after.tobytes()) for answer in answers)
    print(f"  {len(answers)} requests during the update, of which {mixed} saw part of it")
    is_current = np.allclose(after, trainer.serving(request), atol=1e-5)
    print(f"  the server {'scores as' if is_current else 'differs from'} the trained model")
    forget(home, leaver)


def forget(home: Path, user: int) -> None:
    """This comes after the changes are exported, which needs the user in the day before."""
    edit_checkpoint(home / "run", remove={"users": [user]}, all_checkpoints=True)


def run(flags: argparse.Namespace) -> None:
    if flags.data is None:
        print("No --data was given, so these ratings are synthetic.")
    days = Days(ratings.synthetic(30_000) if flags.data is None else ratings.read(flags.data))
    home = flags.directory
    init(incremental_saves=30)
    if not (home / "serving").exists():
        make_first_model(home, days)

    server, done = tf.saved_model.load(str(home / "serving")), latest_day(home / "run")
    if done is None:
        raise ValueError(f"'{home / 'run'}' has no checkpoint. Start again in a new directory")
    if done > FIRST_DAY:
        for day in range(FIRST_DAY + 1, done + 1):
            apply_changes(server, changes_of(home, day))
        forget(home, days.leaver(done))
        print(f"The server has restarted, and caught up to day {done}.")
    if done + flags.days > days.last:
        raise ValueError(f"the ratings end on day {days.last}, and day {done} is done")
    for day in range(done + 1, done + 1 + flags.days):
        run_day(home, days, day, server)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("directory", type=Path, help="keeps the job's files. Another run goes on from them")
    add("--data", type=Path, metavar="DIR", help="ratings.dat and movies.dat (default: synthetic)")
    add("--days", type=shared_flags.count, default=1, help="how many to run (default: %(default)s)")
    try:
        run(parser.parse_args())
    except (ValueError, OSError, CheckpointError, tf.errors.OpError) as error:
        raise SystemExit(f"error: {getattr(error, 'message', error)}") from None


if __name__ == "__main__":
    main()
