"""Import and export. The tests read and write both layouts by hand, from their descriptions."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.saver.layouts import base
from tests.serving.support import (
    KEYS,
    by_key,
    contents,
    make_checkpoint,
    refusal,
    rows_for,
    run,
    run_json,
)
from tests.support.models import Model, make_table, started_session, zipf_batches

ROWS = rows_for(KEYS)


def write_numpy(folder="in/items", **arrays):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, array in {"keys": KEYS, "rows": ROWS, **arrays}.items():
        np.save(f"{folder}/{name}.npy", array)


def write_rec_sdk(folder="in/items", **arrays):
    for name, array in {"key": KEYS, "embedding": ROWS, **arrays}.items():
        Path(folder, name).mkdir(parents=True)
        array.tofile(f"{folder}/{name}/slice.data")
        np.array([*array.shape, array.itemsize], "<i8").tofile(f"{folder}/{name}/slice.attribute")


def test_rec_sdks_layout_is_written_as_it_reads_it(capsys):
    source = make_checkpoint("model", items=(KEYS, ROWS, {"Adagrad_accumulator": ROWS**2}))
    run_json(capsys, "checkpoint", "export", source, "out", "--format=rec-sdk", "--training-state")
    keys = np.fromfile("out/items/key/slice.data", "<i8")
    assert np.fromfile("out/items/key/slice.attribute", "<i8").tolist() == [9, 8]
    for name, expected in (("embedding", ROWS), ("Adagrad_accumulator", ROWS**2)):
        assert np.fromfile(f"out/items/{name}/slice.attribute", "<i8").tolist() == [9, 4, 4]
        values = np.fromfile(f"out/items/{name}/slice.data", "<f4").reshape(9, 4)
        assert by_key(keys, values) == by_key(KEYS, expected)


@pytest.mark.parametrize("layout", ["numpy", "rec-sdk"])
@pytest.mark.parametrize("optimizer", ["adagrad", "adam", "ftrl"])
def test_training_goes_on_from_an_export_that_was_imported(layout, optimizer, capsys, monkeypatch):
    monkeypatch.setattr(base, "_CHUNK_BYTES", 200)
    rule = {"access_threshold": 2} if layout == "numpy" else None
    model, batches = (
        Model(make_table(tier="ddr"), optimizer, access_and_evict_config=rule),
        zipf_batches(8),
    )
    make_table("unused")
    tf.Variable(7, name="global_step", dtype=tf.int64)
    with started_session() as session:
        saver = tf.train.Saver()
        model.train(session, batches[:4])
        saver.save(session, "saved/model")
        uninterrupted = model.train(session, batches[4:])
        run_json(
            capsys, "checkpoint", "export", "saved", "out", "--format", layout, "--training-state"
        )
        done = run_json(capsys, "checkpoint", "import", "out", "back", "--dense", "saved")
        assert (done["prefix"], done["notes"]) == ("back/model.ckpt-7", [])
        assert run_json(capsys, "checkpoint", "diff", "saved", "back")["same"]
        os.rename("back", "moved")
        saver.restore(session, tf.train.latest_checkpoint("moved"))
        assert model.train(session, batches[4:]) == uninterrupted
    if layout == "rec-sdk":
        Path("out/mx-rec-export.json").unlink()
        done = run_json(capsys, "checkpoint", "import", "out", "bare")
        assert sorted(done["tables"]["items"]["slots"]) == sorted(
            open_checkpoint("saved").table("items").slots
        )
    else:
        np.save("out/items/history-counts.npy", np.load("out/items/history-counts.npy") + 1)
        run_json(capsys, "checkpoint", "import", "out", "edited", "--dense", "saved")
        found = run_json(capsys, "checkpoint", "diff", "saved", "edited", code=1)
        assert found["tables"]["items"]["other"] == ["counts or stamps changed"]


def test_a_rec_sdk_checkpoint_restores_and_the_import_says_what_it_cannot_know(capsys):
    moments = {"LazyAdam_momentum": ROWS / 2, "LazyAdam_velocity": ROWS**2}
    write_rec_sdk("D/sparse-model-3/items", history=KEYS, **moments)
    model, bias = Model(optimizer="adam"), tf.Variable(2.5, name="bias")
    with started_session() as session:
        tf.train.Saver([bias]).save(session, "D/model", 3)
        code, _, err = run(capsys, "checkpoint", "import", "D/model-3", "out")
        session.run(bias.assign(0))
        tf.train.Saver().restore(session, tf.train.latest_checkpoint("out"))
        np.testing.assert_array_equal(model.read(session, KEYS), ROWS)
        assert (code, session.run(bias)) == (0, 2.5)
    assert contents("out", "items", "LazyAdam_momentum") == by_key(KEYS, ROWS / 2)
    for unknown in ("on SSD", "how many steps LazyAdam took", "history' was not imported"):
        assert unknown in err


@pytest.mark.parametrize(
    ("keys", "rows"),
    [
        (KEYS.astype(">i8"), ROWS.astype(">f4")),
        (KEYS[:, None], np.asfortranarray(ROWS.astype(np.float64))),
        (np.arange(9, dtype=np.uint8), ROWS.astype(np.float16)),
        (KEYS[:0], ROWS[:0]),
    ],
)
def test_arrays_as_people_save_them(keys, rows, capsys):
    write_numpy(keys=keys, rows=rows)
    Path("in/items/.DS_Store").touch()
    for source, out in (("in", "all"), ("in/items/", "one")):
        assert run_json(capsys, "checkpoint", "import", source, out)["notes"] == []
        assert contents(out, "items") == by_key(keys.ravel(), rows)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"keys": KEYS.astype(float)}, "keys.npy' must hold integers"),
        ({"keys": np.array(["a"] * 9)}, "twice"),
        ({"keys": KEYS.reshape(3, 3)}, "keys.npy' must have the shape [n]"),
        ({"keys": np.int64(3)}, "keys.npy' must have the shape [n]"),
        ({"keys": KEYS.view(np.uint64)}, "beyond int64"),
        ({"keys": np.arange(-1, 8)}, "-1"),
        ({"keys": np.arange(9) % 8 + 500}, "500"),
        ({"rows": ROWS[:8]}, "rows.npy' must have the shape [9, 4]"),
        ({"rows": ROWS[:, 0]}, "rows.npy' must have the shape [n, dim]"),
        ({"rows": np.zeros((9, 8193))}, "a dim from 1 to 8192"),
        ({"rows": ROWS.astype(int)}, "rows.npy' must hold floats"),
        ({"rows": np.full((9, 4), 1e300)}, "too large for float32"),
        ({"slot-m": ROWS[:, :2]}, "slot-m.npy' must have the shape [9, 4]"),
        ({"history-keys": KEYS}, "history-counts.npy' is missing"),
    ],
)
def test_arrays_that_do_not_fit(arrays, message, capsys):
    write_numpy(**arrays)
    assert message in refusal(capsys, "checkpoint", "import", "in", "out")


class MakesADirectory:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_a_pickle_is_never_loaded(capsys):
    write_numpy(rows=np.array([MakesADirectory()]))
    assert "never loaded" in refusal(capsys, "checkpoint", "import", "in", "out")
    Path("in/items/rows.npy").write_bytes(pickle.dumps(MakesADirectory()))
    assert "never loaded" in refusal(capsys, "checkpoint", "import", "in", "out")
    Path("in/items/keys.npy").unlink()
    Path("in/items/rows.npy").rename("in/items/key-emb.npy")
    assert "never loaded" in refusal(capsys, "checkpoint", "import", "in", "out")


@pytest.mark.parametrize(
    "numbers", [[8, 4, 4], [2**62, 4, 4], [-9, -4, 4], [9, 2, 8], [9, 0, 4], [9, 4], [0, 2**40, 4]]
)
def test_a_shape_that_is_not_the_datas(numbers, capsys):
    write_rec_sdk()
    np.array(numbers, "<i8").tofile("in/items/embedding/slice.attribute")
    assert "embedding/slice.attribute" in refusal(capsys, "checkpoint", "import", "in", "out")


def test_folders_that_are_not_whole_tables(capsys):
    def refused(*more):
        return refusal(capsys, "checkpoint", "import", "in", "out", *more)

    assert "neither a directory" in refused()
    write_rec_sdk("in/my items")
    assert "Rename 'in/my items'" in refused()
    os.rename("in/my items", "in/items")
    assert "has no table 'users'" in refused("--table", "users")
    os.rename("in/items/key/slice.data", "in/items/key/slice_0.data")
    assert "the part of one rank" in refused()
    write_numpy()
    assert "two layouts" in refused()
    shutil.rmtree("in")

    source = make_checkpoint("model", items=(KEYS, ROWS), users=(KEYS, ROWS))
    run_json(capsys, "checkpoint", "export", source, "in")
    shutil.rmtree("in/users")
    assert "has no table 'users'" in refused()
    write_numpy(keys=KEYS[:3], rows=ROWS[:3])
    assert "says 9 of dim 4" in refused()
    Path("in/items/keys.npy").unlink()
    os.mkfifo("in/items/keys.npy")
    assert "not a plain file" in refused()
    Path("in/mx-rec-export.json").write_text(json.dumps({"version": 3}))
    assert "it has version 3" in refused()


def as_numpy_reads(layout):
    """The keys, rows and FTRL accumulator in the folder `in`."""
    if layout == "numpy":
        return [np.load(f"in/items/{name}.npy") for name in ("keys", "rows", "slot-ftrl_accum")]
    rows, slot = (
        np.fromfile(f"in/items/{name}/slice.data", "<f4").reshape(ROWS.shape)
        for name in ("embedding", "ftrl_accum")
    )
    return np.fromfile("in/items/key/slice.data", "<i8"), rows, slot


@pytest.mark.parametrize("layout", ["numpy", "rec-sdk"])
def test_damaged_files_are_refused_or_give_a_whole_checkpoint(layout, capsys):
    source = make_checkpoint("model", items=(KEYS, ROWS, {"ftrl_accum": ROWS}))
    run_json(capsys, "checkpoint", "export", source, "in", "--format", layout, "--training-state")
    files = sorted(path for path in Path("in").rglob("*") if path.is_file())
    random, codes = np.random.RandomState(0), []
    for _ in range(120):
        path = files[random.randint(len(files))]
        whole = path.read_bytes()
        start = random.randint(len(whole))
        end = start + random.choice([0, 1, 1, 8, len(whole)])
        inserted = random.choice([b"", b"9" * 18, b"-", b"[", b"\xff" * 8, random.bytes(1)])
        path.write_bytes(whole[:start] + inserted + whole[end:])
        code, _, err = run(capsys, "checkpoint", "import", "in", "out")
        codes.append(code)
        if code == 0:
            # These layouts have no checksums, so a changed number must arrive as it now stands.
            keys, rows, slot = as_numpy_reads(layout)
            assert len(keys) == len(KEYS) and contents("out", "items") == by_key(keys, rows)
            assert contents("out", "items", "ftrl_accum") == by_key(keys, slot)
            shutil.rmtree("out")
        assert code == 0 or "'in" in err
        assert not list(Path().glob("*out*"))
        path.write_bytes(whole)
    assert set(codes) == {0, 2}
