"""Parquet files, read and written by pandas and pyarrow themselves, and `to_pandas`."""

import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mx_rec
from mx_rec.saver.checkpoint import TableWriter, open_checkpoint, write_checkpoint
from mx_rec.saver.editing import edit_checkpoint
from mx_rec.saver.layouts import parquet
from tests.checkpoint import helpers
from tests.editing.support import EVICTED, PREFIXES, STAYS
from tests.serving.support import (
    KEYS,
    by_key,
    contents,
    make_checkpoint,
    refusal,
    rows_for,
    run_json,
)

pandas = pytest.importorskip("pandas")
arrow = pytest.importorskip("pyarrow")
arrow_parquet = pytest.importorskip("pyarrow.parquet")

ROWS = rows_for(KEYS)
EXPORT, IMPORT = ("checkpoint", "export", "--format", "parquet"), ("checkpoint", "import")


def with_words(words, strings=None):
    with TableWriter("words/model", "words", 4, key_type="string", keep_strings=True) as writer:
        writer.add(words, rows_for(words), strings=strings)
        return write_checkpoint("words/model", [writer.close()]).table("words")


def write(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    arrow_parquet.write_table(arrow.table(columns), path, row_group_size=4)
    return path


def test_an_export_with_training_state_imports_as_the_checkpoint_it_came_from(
    days, capsys, monkeypatch
):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 500)
    run_json(capsys, *EXPORT, "run", "out", "--training-state")
    assert sorted(p.name for p in Path("out/items").iterdir()) == [
        "history.parquet",
        "rows.parquet",
    ]
    assert arrow_parquet.ParquetFile("out/items/rows.parquet").num_row_groups > 1
    frame = pandas.read_parquet("out/items/rows.parquet")
    assert list(frame) == ["key", "row", "slot-Adagrad_accumulator"]
    assert by_key(frame["key"], frame["row"]) == contents("run", "items")
    assert run_json(capsys, *IMPORT, "out", "again", "--dense", "run")["notes"] == []
    assert helpers.contents("again") == helpers.contents("run")
    assert run_json(capsys, "checkpoint", "diff", "run", "again")["same"]


def test_changes(days, capsys):
    run_json(capsys, *EXPORT, "run", "out", "--since", PREFIXES[2])
    assert STAYS in set(pandas.read_parquet("out/items/rows.parquet")["key"])
    assert EVICTED in set(pandas.read_parquet("out/items/evicted-keys.parquet")["key"])
    assert "only the changes" in refusal(capsys, *IMPORT, "out", "again")


@pytest.mark.parametrize("words", [["b", "Zoë", "a"], [b"b", b"\xff"], []])
def test_strings_go_out_and_come_back(capsys, words):
    table = with_words(words)
    run_json(capsys, *EXPORT, "words", "out")
    frame = pandas.read_parquet("out/words/rows.parquet")
    assert frame["string"].tolist() == words
    assert frame["key"].tolist() == list(mx_rec.fingerprint(words) if words else [])
    run_json(capsys, *IMPORT, "out", "again")
    assert open_checkpoint("again").table("words").to_pandas().equals(table.to_pandas())


def test_to_pandas_is_indexed_by_key_and_imports_again(capsys):
    frame = (
        open_checkpoint(make_checkpoint("run/model", items=(KEYS, ROWS))).table("items").to_pandas()
    )
    assert frame.index.tolist() == sorted(KEYS) and frame.index.name == "key"
    assert_array_equal(frame.loc[KEYS], ROWS)
    assert frame.to_numpy().dtype == np.float32

    words = with_words(["b", "Zoë", "a"]).to_pandas()
    assert words.index.tolist() == ["Zoë", "a", "b"]
    assert_array_equal(words.loc[["b", "Zoë", "a"]], rows_for(range(3)))
    Path("frames").mkdir()
    frame.to_parquet("frames/items.parquet"), words.to_parquet("frames/words.parquet")
    run_json(capsys, *IMPORT, "frames", "again")
    assert contents("again", "items") == by_key(KEYS, ROWS)
    assert open_checkpoint("again").table("words").to_pandas().equals(words)


def test_a_key_whose_text_is_not_known_keeps_its_fingerprint():
    keys = mx_rec.fingerprint(["a", "b"])
    assert with_words(keys, [b"", b"b"]).to_pandas().index.tolist() == [keys[0], "b"]


def test_files_of_other_tools(capsys):
    write("items.parquet", item=KEYS, vector=ROWS.astype(np.float64).tolist(), score=ROWS[:, 0])
    (note,) = run_json(capsys, *IMPORT, "items.parquet", "one")["notes"]
    assert "Column 'score'" in note
    write(
        "spark/items/part-0.parquet",
        key=KEYS[:0],
        row=arrow.array([], arrow.list_(arrow.float32())),
    )
    write("spark/items/part-1.snappy.parquet", key=KEYS[:5], row=list(ROWS[:5]))
    write("spark/items/part-2.snappy.parquet", key=KEYS[5:], row=list(ROWS[5:]))
    Path("spark/items/_SUCCESS").touch()
    assert run_json(capsys, *IMPORT, "spark", "two")["notes"] == []
    assert contents("one", "items") == contents("two", "items") == by_key(KEYS, ROWS)


def test_an_edit_takes_keys_and_rows_from_parquet():
    with_words(["a", "b", "c"])
    requests = pandas.DataFrame({"user": pandas.Categorical(["a", "x", "c"])})
    requests.iloc[[2, 0, 0]].to_parquet("gone.parquet")
    rows = write("rows.parquet", word=["new"], vector=[[1.0, 2, 3, 4]])
    edit_checkpoint("words", remove={"words": "gone.parquet"}, assign={"words": rows})
    frame = open_checkpoint("words").table("words").to_pandas()
    assert frame.index.tolist() == ["b", "new"] and frame.loc["new"].tolist() == [1, 2, 3, 4]

    make_checkpoint("run/model", items=(KEYS, ROWS))
    pandas.DataFrame({"user": [7.0, np.nan, 1.0]}).iloc[[2, 0, 0]].to_parquet("floats.parquet")
    with pytest.raises(ValueError, match=r"It has: user \(double\)"):
        edit_checkpoint("run", remove={"items": "floats.parquet"})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"key": [1, None], "row": [[1.0], [2.0]]}, "no null in column 'key'"),
        ({"key": [1, 2], "row": [[1.0], None]}, "no null in column 'row'"),
        ({"key": [1, 2], "row": [[1.0], [2.0, 3.0]]}, "1 numbers in each list"),
        ({"key": [1, 1], "row": [[1.0], [2.0]]}, "key 1 twice"),
        ({"key": [1.0], "row": [[1.0]]}, "a column 'key' of integers or strings"),
        ({"a": [1], "b": [2], "row": [[1.0]]}, "It has: a (int64), b (int64)"),
        ({"key": [1]}, "a column 'row' of float lists"),
        ({"key": [1], "row": [[1e39]]}, "too large for float32"),
        ({"key": np.uint64([2**63]), "row": [[1.0]]}, "beyond int64"),
        ({"key": [""], "row": [[1.0]]}, "no empty string"),
        ({"key": [1], "string": ["a"], "row": [[1.0]]}, "fingerprint"),
    ],
)
def test_a_bad_table_is_refused(capsys, columns, message):
    error = refusal(capsys, *IMPORT, write("items.parquet", **columns), "out")
    assert message in error and "items.parquet" in error


def test_a_cut_file_and_a_missing_pyarrow(capsys, monkeypatch):
    path = Path(write("items.parquet", key=KEYS, row=list(ROWS)))
    path.write_bytes(path.read_bytes()[:-9])
    assert "Cannot read 'items.parquet' as Parquet" in refusal(capsys, *IMPORT, path, "out")
    make_checkpoint("run/model", items=(KEYS, ROWS))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "extra `parquet`" in refusal(capsys, *EXPORT, "run", "out")
