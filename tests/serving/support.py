"""Checkpoints with known rows, and ways to export, serve and inspect them."""

import contextlib
import json
import subprocess
from pathlib import Path

import numpy as np

from mx_rec.cli.main import main
from mx_rec.compat import tf
from mx_rec.saver.checkpoint import TableWriter, open_checkpoint, write_checkpoint
from tests.serving import stock_server
from tests.support import forks

LOWEST, HIGHEST = -(2**63), 2**63 - 1
KEYS = np.array([7, LOWEST, 0, HIGHEST, -2, 1, HIGHEST - 1, 2**32, 3], np.int64)


def rows_for(keys, dim=4, seed=0):
    return np.random.RandomState(seed).normal(size=(len(keys), dim)).astype(np.float32)


def make_checkpoint(prefix, dense=None, **tables):
    """Each table is its keys, its rows, and optionally its slots by name."""
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        written = []
        for name, (keys, rows, *rest) in tables.items():
            slots = rest[0] if rest else {}
            writer = stack.enter_context(TableWriter(prefix, name, rows.shape[1], list(slots)))
            writer.add(keys, rows, slots)
            written.append(writer.close())
        write_checkpoint(prefix, written, dense)
    return str(prefix)


def contents(path, table, slot=None):
    """Each key's row, or its slot, as bytes."""
    return {
        key: row.tobytes()
        for chunk in open_checkpoint(path).table(table).chunks()
        for key, row in zip(chunk.keys.tolist(), chunk.slots[slot] if slot else chunk.rows)
    }


def by_key(keys, rows):
    return {int(key): np.asarray(row, np.float32).tobytes() for key, row in zip(keys, rows)}


def gather(keys, rows, wanted, default=0.0):
    """What a lookup of `wanted` gives, from a dictionary."""
    known = dict(zip(np.asarray(keys).tolist(), rows))
    missing = np.broadcast_to(np.float32(default), rows.shape[1:])
    found = [known.get(key, missing) for key in np.ravel(wanted).tolist()]
    return np.array(found, np.float32).reshape(*np.shape(wanted), rows.shape[1])


def export(session, inputs, outputs, directory="export", **arguments):
    builder = tf.saved_model.Builder(directory)
    signatures = {"serving_default": tf.saved_model.predict_signature_def(inputs, outputs)}
    builder.add_meta_graph_and_variables(session, ["serve"], signatures, **arguments)
    builder.save()
    return directory


def serve(directory, inputs, tags=("serve",), signature="serving_default"):
    return stock_server.run_in_session(directory, list(tags), signature, inputs)


def serve_without_mx_rec(jobs):
    """For each (directory, tags, signature, inputs), the results from each of TensorFlow's loaders."""
    described = []
    for i, (model, tags, signature, inputs) in enumerate(jobs):
        np.savez(f"inputs-{i}.npz", **inputs)
        files = {"inputs": f"inputs-{i}.npz", "results": f"results-{i}"}
        described.append({"model": str(model), "tags": tags, "signature": signature, **files})
    Path("jobs.json").write_text(json.dumps(described))
    subprocess.run([*forks.python(), stock_server.__file__, "jobs.json"], check=True)
    loaders = ["session"] if tf.VERSION.startswith("1.") else ["session", "eager"]
    return [
        [dict(np.load(f"{job['results']}-{name}.npz")) for name in loaders] for job in described
    ]


def run(capsys, *words):
    """The exit code of `mx-rec`, and what it printed."""
    capsys.readouterr()
    code = main([str(word) for word in words])
    return (code, *capsys.readouterr())


def run_json(capsys, *words, code=0):
    exit_code, out, err = run(capsys, *words, "--json")
    assert exit_code == code, err
    return json.loads(out)


def refusal(capsys, *words):
    """The message of a command that must fail, and leave nothing behind."""
    before = sorted(Path().rglob("*"))
    code, out, err = run(capsys, *words)
    assert (code, out) == (2, "")
    assert sorted(Path().rglob("*")) == before
    return err
