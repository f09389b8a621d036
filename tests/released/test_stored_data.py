"""What a release stored still opens, whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mx_rec.cli.main import main
from mx_rec.compat import tf
from mx_rec.monitor import DumpHook
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.saver.freeze import freeze
from mx_rec.saver.importing import import_tables
from mx_rec.saver.warm_start import WarmStartHook
from mx_rec.util.initialize import init
from tests.released import model
from tests.released.model import KEYS, Expected, Trainer

pytestmark = pytest.mark.smoke

# Each one's steps, shards and increments.
CHECKPOINTS = {"run/model-3": (3, 1, 0), "run/model-6": (6, 1, 1), "two_ranks/model-3": (3, 2, 0)}


@pytest.fixture(autouse=True)
def copy_of_the_release(graph):
    for entry in Path(__file__).with_name("b7fc3a1").iterdir():
        if entry.is_dir():
            shutil.copytree(str(entry), entry.name)


def check_reads(found, steps):
    assert set(found) == {"items", "words"}
    for name, rows in found.items():
        assert_allclose(rows, Expected(steps).read(name), atol=1e-6)


def check_records(table, expected):
    chunk, found = table.index().lookup(list(expected.rows["items"]))
    assert found.all() and table.size == len(found)
    assert_allclose(chunk.rows, list(expected.rows["items"].values()), atol=1e-6)
    for slot, name in ("LazyAdam_momentum", "m"), ("LazyAdam_velocity", "v"):
        wanted = [expected.slots["items"][key][name] for key in chunk.keys.tolist()]
        assert_allclose(chunk.slots[slot], wanted, rtol=1e-4)


@pytest.mark.parametrize("path", CHECKPOINTS)
def test_a_checkpoint_reads(path):
    (steps, shards, increments), table = CHECKPOINTS[path], open_checkpoint(path).table("items")
    expected = Expected(steps)
    assert (table.version, table.shards, table.increments) == (1, shards, increments)
    assert (table.clock, dict(table.counters)) == (steps - 1, {"LazyAdam_steps": steps})
    check_records(table, expected)
    history = [row for part in table.history() for row in zip(part.keys, part.counts, part.stamps)]
    assert sorted(history) == sorted((k, n, expected.stamps[k]) for k, n in expected.counts.items())
    assert main(["checkpoint", "verify", path]) == 0


@pytest.mark.parametrize("path", CHECKPOINTS)
def test_training_goes_on_from_a_checkpoint_and_saves_on_top_of_it(path):
    init(incremental_saves=5)
    steps = CHECKPOINTS[path][0]
    trainer = Trainer(first=steps)
    with trainer.session(path) as session:
        check_reads(session.raw_session().run(trainer.reads), steps)
        for _ in model.BATCHES[steps:]:
            session.run(trainer.step)
        check_reads(session.raw_session().run(trainer.reads), len(model.BATCHES))
        saved = trainer.saver.save(session.raw_session(), "run/later")
    check_records(open_checkpoint(saved).table("items"), Expected(len(model.BATCHES)))


@pytest.mark.parametrize("frozen", [False, True])
def test_an_export_serves(frozen):
    if frozen:
        freeze("export", "frozen")
    with tf.Session() as session:
        loaded = tf.saved_model.load(session, ["serve"], "frozen" if frozen else "export")
        signature = loaded.signature_def["serving_default"]
        outputs = {name: tensor.name for name, tensor in signature.outputs.items()}
        check_reads(session.run(outputs, {signature.inputs["ids"].name: KEYS}), 6)


@pytest.mark.parametrize("layout", ["numpy", "rec-sdk"])
def test_exported_arrays_import(layout):
    import_tables(layout, "imported")
    check_records(open_checkpoint("imported").table("items"), Expected(6))
    reads = model.reads(model.tables(), tf.constant(KEYS))
    with tf.train.SingularMonitoredSession([WarmStartHook("imported")]) as session:
        check_reads(session.run(reads), 6)


def test_a_dump_compares_with_a_new_one():
    trainer = Trainer()
    hook = DumpHook("new", [1, 2], {"loss": trainer.loss}, {"items": np.array([1, 2])})
    with trainer.session(hooks=[hook]) as session:
        session.run(trainer.step)
        assert main(["compare", "dump", "new", "--atol", "1e-5"]) == 1
        session.run(trainer.step)
    assert main(["compare", "dump", "new", "--atol", "1e-5"]) == 0


def test_a_graph_and_its_report_open(capsys):
    assert main(["graph", "graph"]) == 0
    assert "2 of 4 lookups prepared in the dataset, and 16 ops moved" in capsys.readouterr().out
