"""Lists of keys, and rows to assign, as people and their tools save them."""

from pathlib import Path

import numpy as np
import pytest

import mx_rec
from mx_rec.saver.checkpoint import TableWriter, open_checkpoint, write_checkpoint
from mx_rec.saver.editing import edit_checkpoint
from tests.editing.support import files_with, snapshot
from tests.serving.support import by_key, contents, run_json

BIG = 1234567890123456789
INTEGERS = [7, -20, BIG, 99]
WORDS = ["ann", "Zoë 李", "a,b", " pad ", 'say "hi"', "#tag", "007", "7"]


@pytest.fixture(autouse=True)
def saved(graph):
    items = TableWriter("run/model", "items", 2, key_type="integer")
    words = TableWriter("run/model", "words", 2, key_type="string", keep_strings=True)
    for writer, keys in ((items, INTEGERS), (words, WORDS)):
        writer.add(keys, np.zeros([len(keys), 2]))
    write_checkpoint("run/model", [items.close(), words.close()])


def written(name, data):
    if isinstance(data, np.ndarray):
        np.save(name, data)
    elif isinstance(data, dict):
        np.savez(name, **data)
    else:
        Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return name


def words_left(path="run"):
    chunks = open_checkpoint(path).table("words").chunks()
    return {s.decode(): row.tolist() for c in chunks for s, row in zip(c.strings, c.rows)}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain", f"7\n-20\n{BIG}"),
        ("windows.txt", f"\ufeff7\r\n\r\n -20\t\r\n{BIG}\xa0\r\n7\r\n"),
        ("mac.txt", f"7\r-20\r{BIG}\r"),
        ("typed.txt", f"# Request 12, of May\n+007  # Twice\n-20.0\n{BIG}\n"),
        ("sheet.csv", f'sep=;\nUsers to delete;;\n;;\n"user id";;\n"7";;\n;-20;\n="{BIG}";;\n'),
        ("columns.csv", f',Key,why\n0,7,"a, b"\n,,\n1,-20,\n2,{BIG},5\n'),
        ("keys.npy", np.array([[7], [-20], [BIG]])),
        ("text.npy", np.array(["7", "-20", str(BIG)])),
        ("keys.npz", {"ids": [7, -20, BIG]}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_lists_of_integers(name, data):
    done = edit_checkpoint("run", remove={"items": written(name, data)})
    assert list(contents("run", "items")) == [99] and done.not_found == {"items": 0}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.txt", 'ann \nZoë 李\n\na,b\n" pad "\nsay "hi"\n#tag\n007\n'),
        (
            "sheet.csv",
            '\ufeffann,\r\nZoë 李,\r\n,\r\n"a,b",\r\n" pad ",\r\n"say ""hi""",\r\n#tag,\r\n="007",',
        ),
        ("text.npy", np.array(WORDS[:-1])),
        ("fingerprints.npy", None),
    ],
    ids=["plain", "", "", ""],
)
def test_lists_of_strings_whose_text_goes_too(name, data):
    data = mx_rec.fingerprint(WORDS[:-1]) if data is None else data
    assert files_with("Zoë 李".encode())
    edit_checkpoint("run", remove={"words": written(name, data)}, all_checkpoints=True)
    assert list(words_left()) == ["7"] and not files_with("Zoë 李".encode())


@pytest.mark.parametrize(
    ("table", "name", "data", "message"),
    [
        (
            "items",
            "a.csv",
            "id\n7\n1.23457E+18\n",
            "line 3: '1.23457E+18' is in scientific notation",
        ),
        (
            "items",
            "a.csv",
            "7\n1234567890123450000\n",
            "line 2: '1234567890123450000' has only zeros",
        ),
        ("items", "a.csv", f"{BIG}.0\n", "line 1: '1234567890123456789.0' was written as a float"),
        ("items", "a.csv", "7\n1,234\n", "line 2: '1,234' may be one number in groups"),
        ("items", "a.csv", "7.000\n", "line 1: '7.000' may be one number in groups"),
        ("items", "a.csv", ",id\n0,7\n", "line 2: '0,7' has several columns"),
        ("items", "a.txt", "7\nann\n", "line 2: 'ann' is not a whole number"),
        ("items", "a.txt", "7\n#N/A\n", "line 2: '#N/A' is not a whole number"),
        ("items", "a.txt", "u7\n", "line 1: 'u7' is not a whole number"),
        ("items", "a.txt", "ann\nbob\n", "line 1: 'ann' is not a whole number"),
        ("items", "a.txt", f"{2**63}\n", "beyond int64"),
        ("items", "a.txt", "-1\n", "means no key"),
        ("items", "a.txt", "7\n".encode("utf-16"), "line 1: it is not UTF-8"),
        ("items", "a.xlsx", "", "is a workbook"),
        ("items", "a.npy", np.array([7.0]), "must be int64 or strings"),
        ("items", "a.npy", np.array([2**63], np.uint64), "beyond int64"),
        ("items", "a.npy", np.array([7, None]), "Pickled objects are never loaded"),
        ("items", "a.npy", np.ones([2, 2], int), "must have the shape [n]"),
        ("items", "a.npz", "7\n", "Write it with numpy.savez"),
        ("words", "a.txt", "ann\nZoë\n".encode("cp1252"), "line 2: it is not UTF-8"),
        ("words", "a.txt", "ann\n1.23457E+18\n", "line 2: '1.23457E+18' looks like a number"),
        ("words", "a.txt", '"ann\n', "line 1: '\"ann' has a quote that is not closed"),
        ("words", "a.csv", "a,b\n", "line 1: 'a,b' has several columns"),
        ("words", "a.npy", np.array([7]), "too small to be their fingerprints"),
    ],
    ids=lambda _: "",
)
def test_a_list_that_is_in_doubt_is_refused(table, name, data, message):
    path, before = written(name, data), snapshot("run")
    with pytest.raises(ValueError) as raised:
        edit_checkpoint("run", remove={table: path})
    assert message in str(raised.value) and name in str(raised.value)
    assert snapshot("run") == before


def test_an_empty_list_is_no_error_and_several_lists_add_up(capsys):
    done = edit_checkpoint("run", remove={"items": written("none.csv", "user_id\n")})
    assert "is empty" in done.notes[-1] and len(contents("run", "items")) == 4
    lists = [f"--remove=items={written(f'{key}.txt', str(key))}" for key in (7, 99)]
    run_json(capsys, "checkpoint", "edit", "run", *lists)
    assert set(contents("run", "items")) == {-20, BIG}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("pandas.csv", "key,0,1\n7,0.5,-1\n8,2,1e-3\n"),
        ("german.csv", "id;x;y\r\n7;0,5;-1;\r\n;;;\r\n8;2;0,001;\r\n"),
        ("vectors.txt", "7 0.5  -1\n8 2 0.001 \n"),
        ("rows.npz", {"keys": [7, 8], "rows": [[0.5, -1], [2, 1e-3]]}),
        ("vectors", None),
    ],
    ids=lambda _: "",
)
def test_rows_to_assign(name, data):
    if data is None:
        Path("vectors/items").mkdir(parents=True)
        np.save("vectors/items/keys", [7, 8]), np.save("vectors/items/rows", [[0.5, -1], [2, 1e-3]])
    edit_checkpoint("run", assign={"items": name if data is None else written(name, data)})
    zeros = by_key(INTEGERS, np.zeros([4, 2]))
    assert contents("run", "items") == {**zeros, **by_key([7, 8], [[0.5, -1], [2, 1e-3]])}


def test_assigned_and_resized_strings_keep_their_text():
    rows = written("rows.csv", 'word,x,y,z\n"a,b",1,2,3\nnéw,4,5,6\n')
    edit_checkpoint("run", assign={"words": rows}, resize={"words": 3})
    assert words_left() == {**{key: [0, 0, 0] for key in WORDS}, "a,b": [1, 2, 3], "néw": [4, 5, 6]}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "7,1,2\n8,1\n", "line 2: '8,1' is not a key and 2 numbers"),
        ("a.csv", "7,1,x\n", "line 1: 'x' is not a number"),
        ("a.csv", "7,1,nan\n", "line 1: 'nan' is not a finite float32"),
        ("a.csv", "7,1,2\n7,1,2\n", "Key 7 has several rows"),
        ("a.npz", {"keys": [7], "rows": [[1, 1e39]]}, "The row of key 7"),
        ("a.npz", {"keys": [7], "rows": [[1, 2, 3]]}, "need numbers of shape [1, 2]"),
        ("a.npz", {"keys": [7]}, "keys=..., rows=..."),
        ("a.npy", np.ones([1, 2]), "assigning takes two"),
    ],
    ids=lambda _: "",
)
def test_bad_rows_are_refused(name, data, message):
    with pytest.raises(ValueError) as raised:
        edit_checkpoint("run", assign={"items": written(name, data)})
    assert message in str(raised.value) and name in str(raised.value)
