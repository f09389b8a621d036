"""DumpHook, and `mx-rec compare`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mx_rec.cli.main import main
from mx_rec.compat import tf
from mx_rec.monitor import DumpHook
from mx_rec.optimizers.accumulation import AccumulatingOptimizer
from tests.monitor.support import FedGradients, hooked_session
from tests.support import models


def loaded(path):
    with np.load(str(path), allow_pickle=False) as archive:
        names = json.loads(archive["manifest"].tobytes())["names"]
        return {name: archive[f"values_{i}"] for i, name in enumerate(names)}


def dump_run(folder, batches, tier="cache", steps=range(1, 100), keys=range(300)):
    with tf.Graph().as_default():
        model = models.Model(models.make_table(tier=tier))
        hook = DumpHook(folder, steps, {"loss": model.loss}, {"items": keys})
        with hooked_session(hook) as session:
            model.train(session, batches)


def dump_values(folder, **values):
    with tf.Graph().as_default():
        train = tf.train.GradientDescentOptimizer(1).minimize(tf.get_variable("w", []))
        hook = DumpHook(folder, [1], {name: tf.constant(value) for name, value in values.items()})
        with tf.train.SingularMonitoredSession([hook]) as session:
            session.run(train)


def compared(capsys, *arguments):
    capsys.readouterr()
    code = main(["compare", *arguments])
    captured = capsys.readouterr()
    return code, captured.out + captured.err


@pytest.mark.releases
def test_it_holds_the_steps_tensors_and_the_state_after_it(tmp_path):
    model, step = FedGradients(), tf.train.get_or_create_global_step()
    train = model.apply(global_step=step)
    rows = models.sparse_lookup(model.table, tf.constant([4, 0, 77], tf.int64), is_train=False)
    tensors = [model.fed["items"], "weights", step]
    hook, expected = DumpHook("dump", [2, 4], tensors, {model.table: [4, 0, 77]}), {}
    with hooked_session(hook) as session:
        for i in range(1, 6):
            session.run(train, model.feed(items=i))
            # A run that does not train is no step, and needs no feed.
            expected[i] = [np.full(model.SHAPE, i), *session.run([model.weights, step, rows])]
    assert sorted(path.name for path in tmp_path.glob("dump/*")) == [
        "step-2.rank-0.npz",
        "step-4.rank-0.npz",
    ]
    for i in (2, 4):
        np.testing.assert_equal(list(loaded(f"dump/step-{i}.rank-0.npz").values()), expected[i])


def test_dumping_leaves_no_trace():
    def trained(*hooks):
        with tf.Graph().as_default():
            model = models.Model(models.make_table(tier="ddr"))
            with hooked_session(*hooks) as session:
                return model.train(session, models.zipf_batches(10)), model.table.stats()

    assert trained(DumpHook("dump", range(1, 11), rows={"items": range(-5, 400)})) == trained()
    assert len(list(Path("dump").iterdir())) == 10


def test_a_step_of_micro_batches_is_dumped_after_its_update():
    model = FedGradients()
    dense = AccumulatingOptimizer(tf.train.GradientDescentOptimizer(1), 3)
    train = model.apply(dense=dense, global_step=tf.train.get_or_create_global_step())
    with hooked_session(DumpHook("dump", [2], {"fed": model.fed["items"]})) as session:
        for i in range(1, 10):
            session.run(train, model.feed(items=i))
    assert loaded("dump/step-2.rank-0.npz")["fed"][0, 0] == 6


def test_compare_finds_the_first_step_that_differs(capsys):
    batches = models.zipf_batches(12)
    dump_run("a", batches)
    dump_run("same", batches, tier="ddr", keys=range(299, -1, -1))
    assert compared(capsys, "a", "same") == (0, "Equal: 12 steps, from 1 to 12\n")
    lost = batches[9, 0, 0]
    batches[9, 0, 0] = -1
    dump_run("b", batches)
    code, text = compared(capsys, "a", "b")
    first, loss, rows, equal = text.splitlines()
    assert (code, first, equal) == (1, "First difference: step 10", "Equal: 9 steps, from 1 to 9")
    assert loss.startswith("  tensor 'loss': ")
    assert "table 'items': 4 of 1,200 values differ" in rows and f"key {lost}, column 0" in rows

    Path("same/step-12.rank-0.npz").unlink()
    assert compared(capsys, "a", "same") == (
        1,
        "Equal: 11 steps, from 1 to 11\nOnly in A: step 12\n",
    )
    shutil.copy("same/step-3.rank-0.npz", "same/step-3.rank-1.npz")
    assert "step 3\n  rank 1: only in B\n" in compared(capsys, "a", "same")[1]


@pytest.mark.parametrize(
    "a, b, options, expected",
    [
        ([np.nan, np.inf, 0.0], [np.nan, np.inf, 0.0], [], None),
        ([1.0, np.nan], [1.0, 2.0], ["--atol", "9"], "first at [1]: nan in A, 2.0 in B"),
        ([1.0, np.inf], [1.0, -np.inf], [], "inf in A, -inf in B"),
        (100.0, 100.5, ["--rtol", "0.01"], None),
        (100.0, 100.5, ["--atol", "0.6"], None),
        (100.0, 100.5, ["--atol", "0.4"], "'x': 100.0 in A, 100.5 in B"),
        (2**62, 2**62 + 1, ["--rtol", "0.5"], f"{2**62 + 1} in B"),
        ([[1, 2]], [1, 2], [], "int32 [1, 2] in A, int32 [2] in B"),
        (["a", "é"], ["a", "é"], [], None),
        (["a", "b"], ["a", "bc"], [], "b'bc' in B"),
        ("a", "b", [], "b'b' in B"),
        ([True], [False], [], "True in A"),
        ([], [], [], None),
    ],
)
def test_what_counts_as_equal(a, b, options, expected, capsys):
    dump_values("a", x=a)
    dump_values("b", x=b)
    code, text = compared(capsys, "a", "b", *options)
    assert code == (expected is not None) and (expected or "Equal: step 1") in text


def test_bad_dumps_are_errors_that_name_the_file(capsys):
    dump_values("a", x=[1.0, 2.0])
    dump_values("b", y=[1.0, 2.0])
    assert "'x': only in A\n  tensor 'y': only in B" in compared(capsys, "a", "b")[1]
    path, whole = Path("b/step-1.rank-0.npz"), Path("a/step-1.rank-0.npz").read_bytes()

    def is_refused(damaged):
        path.write_bytes(damaged)
        code, text = compared(capsys, "a", "b")
        assert code == 0 or (code == 2 and f"{path} is damaged" in text)
        return code == 2

    values = whole.index(np.float32([1, 2]).tobytes())
    for place in [*range(0, len(whole), 23), values]:
        assert is_refused(whole[:place])
        # A byte of the archive's dates, say, may change: the file still says what it did.
        if not is_refused(whole[:place] + b"\xa5" + whole[place + 1 :]):
            assert {name: x.tolist() for name, x in loaded(path).items()} == {"x": [1, 2]}

    def with_manifest(version, values, names=("x",), **arrays):
        manifest = json.dumps({"format": "mx_rec dump", "version": version, "names": names})
        arrays.update(manifest=np.frombuffer(manifest.encode(), np.uint8), values_0=values)
        np.savez(str(path), **arrays)
        return compared(capsys, "a", "b")

    assert "has format version 2" in with_manifest(2, np.ones(2))[1]
    assert "allow_pickle" in with_manifest(1, np.array([{}]))[1]
    assert "not a list of strings" in with_manifest(1, np.ones(2), names="x")[1]
    assert "not signed integers" in with_manifest(1, np.ones((1, 2)), keys_0=["7"])[1]
    swapped = loaded("a/step-1.rank-0.npz")["x"]
    assert with_manifest(1, swapped.astype(swapped.dtype.newbyteorder()))[0] == 0
    path.rename("b/step-2.rank-0.npz")
    for other, message in [
        ("b", "no step in common"),
        (".", "holds no dump"),
        ("c", "No such file"),
    ]:
        code, text = compared(capsys, "a", other)
        assert code == 2 and message in text


def test_compare_needs_no_tensorflow(tmp_path):
    dump_values("a", x=1.0)
    program = (
        "import sys; sys.modules['tensorflow'] = None; from mx_rec.cli.main import main; main()"
    )
    command = [sys.executable, "-c", program, "compare", str(tmp_path / "a"), str(tmp_path / "a")]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2]) == b"Equal: step 1\n"


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"steps": 5}, "list or a range"),
        ({"steps": []}, "no step"),
        ({"steps": [0]}, "at least 1"),
        ({"tensors": []}, "nothing to dump"),
        ({"tensors": ["missing"]}, "no such tensor"),
        ({"tensors": ["items"]}, "table's cache"),
        ({"tensors": [3]}, "tensors, variables and their names"),
        ({"rows": {"item": [1]}}, "no table named 'item'"),
        ({"rows": {"items": [1.5]}}, "must be an integer"),
        ({"rows": {"items": [2**63]}}, "A key to dump"),
        ({"rows": ["items"]}, "must be a dict"),
    ],
)
def test_a_bad_argument_is_refused_before_training(arguments, message):
    model = models.Model()
    with pytest.raises((TypeError, ValueError), match=message):
        DumpHook("dump", **{"steps": [1], "tensors": [model.loss], **arguments}).begin()


def test_steps_that_never_come_get_a_warning(caplog):
    dump_run("a", models.zipf_batches(2), steps=[3])
    assert "DumpHook wrote nothing" in caplog.text
