"""Writes checkpoints as Rec SDK does, from the description in docs/formats.md."""

import json
import struct
from pathlib import Path

import numpy as np

from mx_rec.compat import tf

DIM = 4
ADAM = ("LazyAdam_momentum", "LazyAdam_velocity")


def records_for(keys, seed=0, slots=()):
    """Each key's row, and then its slots."""
    random = np.random.RandomState(seed)
    return {int(key): random.rand(1 + len(slots), DIM).astype("<f4") for key in keys}


def by_rank(keys, ranks):
    return [[key for key in keys if abs(key) % ranks == rank] for rank in range(ranks)]


def write_column(folder, parts, shape=(), is_merged=True):
    """`parts` has each rank's bytes."""
    folder.mkdir(parents=True)
    files = {f"slice_{rank}.data": part for rank, part in enumerate(parts)}
    if is_merged:
        files = {"slice.data": b"".join(files[name] for name in sorted(files))}
        files["slice.attribute"] = np.array(shape, "<i8").tobytes()
    for name, content in files.items():
        (folder / name).write_bytes(content)


def write_table(folder, records, slots=(), ranks=1, is_merged=True):
    owned, folder = by_rank(records, ranks), Path(folder)
    keys = [np.array(own, "<i8").tobytes() for own in owned]
    write_column(folder / "key", keys, [len(records), 8], is_merged)
    for plane, name in enumerate(["embedding", *(slots if records else ())]):
        parts = [b"".join(records[key][plane].tobytes() for key in own) for own in owned]
        write_column(folder / name, parts, [len(records), DIM, 4], is_merged)


def write_history(folder, history, thresholds, clock, ranks=1, is_merged=True):
    """`history` has each key's count and stamp."""
    parts = [
        np.array([clock, *(n for key in own for n in (key, *history[key]))], "<i8").tobytes()
        for own in by_rank(history, ranks)
    ]
    write_column(Path(folder, "history_record"), parts, [0, DIM, 4], is_merged)
    parts = [np.array(thresholds, "<i4").tobytes()] * ranks
    write_column(Path(folder, "table_2_threshold"), parts, [0, DIM, 4], is_merged)


def write_ssd(directory, step, records, ranks=1, is_delta=False, table="items"):
    """Two files for each rank, each of which starts with a stale record."""
    for rank, own in enumerate(by_rank(records, ranks)):
        folder = Path(directory, f"ssd_sparse_model_rank_{rank}", table)
        folder.mkdir(parents=True, exist_ok=True)
        listed = struct.pack("<I", len(table)) + table.encode() + struct.pack("<3Q", 2, 3, 11)
        (folder / f"{table}.meta.{step}").write_bytes(listed)
        for number, keys in ((3, own[::2]), (11, own[1::2])):
            kept = [records[key] for key in keys]
            data = [struct.pack("<Q", one.size) + one.tobytes() for one in kept[-1:] + kept]
            places = [struct.pack("<qI", k, (i + 1) * len(data[0])) for i, k in enumerate(keys)]
            start = f"{'delta-' if is_delta else ''}{number}"
            (folder / f"{start}.meta.{step}").write_bytes(b"".join(reversed(places)))
            (folder / f"{start}.data.{step}").write_bytes(b"".join(data))


def write_index(directory, *saves):
    entries = [
        {"timestamp": "1", "export_tag": "DueTime", "type": kind, "global_step": step, "cost_ms": 9}
        for kind, step in saves
    ]
    Path(directory, "model_index.json").write_text(json.dumps(entries, indent=4))


def write_dense(prefix, step, **values):
    with tf.Graph().as_default(), tf.Session() as session:
        tf.Variable(step, name="global_step", dtype=tf.int64)
        for name, value in values.items():
            tf.Variable(np.float32(value), name=name)
        session.run(tf.global_variables_initializer())
        Path(prefix).parent.mkdir(parents=True, exist_ok=True)
        return tf.train.Saver().save(session, prefix, step, write_meta_graph=False)


def beta_powers(steps, beta1=0.9, beta2=0.999, suffix=""):
    powers = {}
    for name, beta in (("beta1_power", beta1), ("beta2_power", beta2)):
        powers[name + suffix] = np.full(steps + 1, beta, np.float32).cumprod(dtype=np.float32)[-1]
    return powers


def write_series(directory="run", ssd=".", ranks=2, slots=ADAM):
    """A base at step 10 and deltas at 20 and 30, with keys that move between DDR and SSD.

    Gives each step's whole table.
    """
    saves = {
        10: (range(40), range(36, 140)),
        20: (range(30, 60), range(0, 150, 7)),
        30: ([], range(55, 58)),
    }
    whole, tables = {}, {}
    for step, (in_ddr, on_ssd) in saves.items():
        is_delta = step != 10
        ddr, lower = records_for(in_ddr, step, slots), records_for(on_ssd, step + 1, slots)
        write_dense(f"{directory}/model.ckpt", step, weight=step, **beta_powers(step))
        name = f"{'delta-' if is_delta else ''}sparse-model.ckpt-{step}"
        write_table(Path(directory, name, "items"), ddr, slots, ranks)
        write_ssd(ssd, step, lower, ranks, is_delta)
        whole = tables[step] = {**whole, **lower, **ddr}
    write_index(directory, ("base", 10), ("delta", 20), ("delta", 30))
    return tables
