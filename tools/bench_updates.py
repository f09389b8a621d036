"""Measures an updatable model beside a plain frozen one: making changes, applying them, and lookups.

Run it as `python -m tools.bench_updates`. It needs disk space for six times the table.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np

from mx_rec.compat import tf
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.optimizers import gradient_descent
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.saver.exporting import export_tables
from mx_rec.saver.freeze import freeze
from mx_rec.saver.importing import LAYOUTS
from mx_rec.saver.updates import apply_changes
from mx_rec.util.initialize import init
from tools.bench_storage import Figure

BATCHES = (256, 4096)
SHARE = 0.01
_FILL = 50_000


class Server:
    """A loaded model whose one output is the rows of its ids."""

    def __init__(self, directory: Path, is_eager: bool) -> None:
        self.model: Any
        if is_eager:
            self.model = tf.saved_model.load_v2(str(directory))
            call = self.model.signatures["serving_default"]
            self.ask: Callable[[np.ndarray], Any] = lambda ids: call(tf.constant(ids))["rows"]
            return
        session = tf.Session(graph=tf.Graph())
        with session.graph.as_default():
            self.model = session, tf.saved_model.load(session, ["serve"], str(directory))
        signature = self.model[1].signature_def["serving_default"]
        self.ask = functools.partial(
            lambda fetch, feed, ids: session.run(fetch, {feed: ids}),
            signature.outputs["rows"].name,
            signature.inputs["ids"].name,
        )


def _table(dim: int, keys: int) -> Any:
    start = tf.random_normal_initializer(seed=1)
    sizes: dict[str, Any] = {
        "device_vocabulary_size": _FILL,
        "host_vocabulary_size": max(_FILL, 2 * keys),
    }
    return create_table(tf.int64, dim, "items", start, **sizes)


@contextlib.contextmanager
def _trainer(dim: int, keys: int, folder: Path) -> Iterator[Callable[[np.ndarray, int], str]]:
    """A function that trains some keys, and gives the checkpoint of that day."""
    with tf.Graph().as_default() as graph:
        ids = tf.placeholder(tf.int64, [None])
        loss = tf.reduce_sum(sparse_lookup(_table(dim, keys), ids))
        step = gradient_descent.create_hash_optimizer(0.1).minimize(loss)
        saver, start = tf.train.Saver(max_to_keep=2), tf.global_variables_initializer()
        modify_graph_and_start_emb_cache()

    def train(touched: np.ndarray, day: int) -> str:
        for first in range(0, len(touched), _FILL):
            session.run(step, {ids: touched[first : first + _FILL]})
        with graph.as_default():
            return str(saver.save(session, str(folder / "model"), day, write_meta_graph=False))

    with contextlib.closing(tf.Session(graph=graph)) as session:
        session.run(start)
        yield train


def _export(checkpoint: str, dim: int, keys: int, out: Path) -> None:
    with tf.Graph().as_default(), tf.Session() as session:
        ids = tf.placeholder(tf.int64, [None])
        rows = sparse_lookup(_table(dim, keys), ids, is_train=False)
        tf.train.Saver().restore(session, checkpoint)
        tf.saved_model.simple_save(session, str(out), {"ids": ids}, {"rows": rows})


def _timed(call: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(*arguments, **options), time.perf_counter() - start


def _lookup_seconds(servers: list[Server], batches: np.ndarray) -> np.ndarray:
    """The median of each server, which take turns."""
    return np.median([[_timed(one.ask, ids)[1] for one in servers] for ids in batches], 0)


def figures(keys: int, dim: int, days: int, is_eager: bool, folder: Path) -> Iterator[Figure]:
    init(incremental_saves=days)
    random, count = np.random.RandomState(0), max(1, int(keys * SHARE))
    every = random.randint(0, 2**62, keys + days * count)
    held = keys
    with _trainer(dim, keys, folder / "run") as train:
        old = train(every[:keys], 0)
        _export(old, dim, keys, folder / "export")
        servers, whole = [], []
        for is_updatable in (False, True):
            out = folder / f"frozen-{is_updatable}"
            _, freezing = _timed(freeze, folder / "export", out, updatable=is_updatable)
            server, loading = _timed(Server, out, is_eager)
            servers.append(server)
            whole.append(freezing + loading)
        yield Figure("Freeze and load, plain (s)", whole[0])
        yield Figure("Freeze and load, updatable (s)", whole[1])

        making, applying, lookups = [], [], []
        for day in range(1, days + 1):
            fresh = every[held : held + count // 10]
            new = train(np.append(every[random.randint(0, held, count - len(fresh))], fresh), day)
            held += len(fresh)
            out, options = folder / "changes", {"since": open_checkpoint(old)}
            exported = _timed(export_tables, open_checkpoint(new), out, LAYOUTS["numpy"], **options)
            making.append(exported[1])
            applying.append(_timed(apply_changes, servers[1].model, out)[1])
            shutil.rmtree(out)
            asked = (every[random.randint(0, keys, (40, batch))] for batch in BATCHES)
            lookups.append([_lookup_seconds(servers, batches) for batches in asked])
            old = new

    yield Figure(f"Export {SHARE:.0%} of changes, median (ms)", 1e3 * float(np.median(making)))
    yield Figure("Apply them, median (ms)", 1e3 * float(np.median(applying)))
    shares = 100 * np.array(applying) / whole[0]
    summary = {"first": shares[0], "median": np.median(shares), "mean": shares.mean()}
    for name, share in {**summary, "slowest": shares.max()}.items():
        yield Figure(f"Apply them, {name} (% of a plain freeze and load)", share)
    for batch, (plain, updatable) in zip(BATCHES, np.transpose(lookups, (1, 2, 0))):
        yield Figure(f"Look up {batch} keys, plain (us)", 1e6 * np.median(plain))
        for name, pick in (("median", np.median), ("worst", np.max)):
            yield Figure(
                f"Look up {batch} keys, updatable / plain, {name} day", pick(updatable / plain)
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--keys", type=int, default=1_000_000, help="default: %(default)s")
    add("--dim", type=int, default=32, help="default: %(default)s")
    add("--days", type=int, default=30, help="updates of 1%% each (default: %(default)s)")
    add("--eager", action="store_true", help="load with tf.saved_model.load, and not in a Session")
    add("--directory", help="for the files (default: TMPDIR)")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=flags.directory) as folder:
        for figure in figures(flags.keys, flags.dim, flags.days, flags.eager, Path(folder)):
            print(figure.line(), flush=True)


if __name__ == "__main__":
    main()
