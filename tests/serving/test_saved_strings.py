"""Strings in `SavedTable`, `TableWriter`, exports and imports."""

from pathlib import Path

import numpy as np
import pytest

import mx_rec
from mx_rec.saver.checkpoint import CheckpointError, TableWriter, open_checkpoint, write_checkpoint
from mx_rec.saver.comparing import compare
from mx_rec.saver.editing import edit_checkpoint
from mx_rec.saver.exporting import export_tables
from mx_rec.saver.importing import LAYOUTS, import_tables
from mx_rec.saver.sparse import export
from mx_rec.saver.warm_start import WarmStartHook
from mx_rec.util.initialize import init
from tests.support.words import ODD, WordJob, saved_words, words_of

WORDS = [*ODD, *words_of(range(20_000))]


def written(prefix, words, **arguments):
    arguments = {"key_type": "string", "keep_strings": True, **arguments}
    with TableWriter(prefix, "items", 2, **arguments) as writer:
        writer.add(words, [[len(word), 1] for word in words])
        return write_checkpoint(prefix, [writer.close()])


def exported_strings(folder):
    data, ends = (np.load(f"{folder}/string-{name}.npy") for name in ("bytes", "ends"))
    return [part.tobytes() for part in np.split(data, ends)[:-1]]


def test_strings_are_keys_to_a_writer_and_an_index():
    table = written("run/model", WORDS).table("items")
    assert (table.version, table.keep_strings) == (3, True)
    assert saved_words("run") == {word: [len(word), 1] for word in WORDS}
    index = table.index()
    for words in (WORDS, WORDS[::-997], ODD[:1]):
        for keys in (words, mx_rec.fingerprint(words)):
            chunk, found = index.lookup(keys)
            assert chunk.strings.tolist() == words and found.all()
    assert index.lookup(["名前\n", "other", ""])[1].tolist() == [True, False, False]
    plain = written("plain/model", ["a"], keep_strings=False).table("items").index().lookup(["a"])
    assert plain[0].strings is None and plain[1].all()


def test_strings_survive_an_export_and_an_import():
    old, new = written("old/model", WORDS[:100]), written("new/model", WORDS[50:])
    export_tables(new, "whole", LAYOUTS["numpy"])
    keys = np.load("whole/items/keys.npy")
    assert mx_rec.fingerprint(exported_strings("whole/items")).tolist() == keys.tolist()
    assert saved_words(import_tables("whole", "back").prefix) == saved_words("new")
    export_tables(new, "changes", LAYOUTS["numpy"], since=old)
    assert exported_strings("changes/items") == WORDS[100:]
    (note,) = export_tables(new, "theirs", LAYOUTS["rec-sdk"]).notes
    assert "no place for the strings of 'items'" in note
    assert not open_checkpoint(import_tables("theirs", "bare").prefix).table("items").keep_strings


def test_strings_reach_a_pickled_dict_a_diff_and_a_warm_start():
    kept, bare = written("kept/model", ODD[:3]), written("bare/model", ODD[:3], keep_strings=False)
    assert set(np.load(export(checkpoint="kept")["items"], allow_pickle=True).item()) == set(
        ODD[:3]
    )
    assert compare(kept, bare).tables["items"].other == ["keep_strings: True -> False"]
    job = WordJob(dim=2, more=lambda _: WarmStartHook("kept").begin())
    assert saved_words(job.save()) == saved_words("kept")


def test_an_edit_takes_a_string_out_of_every_file():
    init(incremental_saves=5)
    job = WordJob().train([["a person", *WORDS[10:50]]])
    job.save("run/model", 1)
    job.train([["a person", "another"]]).save("run/model", 2)
    edit_checkpoint("run", remove={"items": ["a person"]}, all_checkpoints=True)
    assert not any(b"a person" in path.read_bytes() for path in Path("run").rglob("*.rows"))
    assert set(saved_words("run")) == {b"another", *WORDS[10:50]}


def test_an_array_of_strings_is_imported_as_keys():
    Path("in/items").mkdir(parents=True)
    np.save("in/items/keys", ["cat", "é"])
    np.save("in/items/rows", np.eye(2))
    assert saved_words(import_tables("in", "out").prefix) == {b"cat": [1, 0], "é".encode(): [0, 1]}


@pytest.mark.parametrize(
    "name, array, message",
    [
        ("string-ends", [2, 1], "must rise"),
        ("string-ends", [1, 99], "must rise"),
        ("string-ends", [1], "an integer for each of the 2 keys"),
        ("string-bytes", np.frombuffer(b"ba", np.uint8), "not the fingerprint of its string"),
        ("string-bytes", [97, 98], "be uint8"),
    ],
)
def test_strings_that_do_not_fit_their_keys_are_not_imported(name, array, message):
    export_tables(written("run/model", [b"a", b"b"]), "out", LAYOUTS["numpy"])
    np.save(f"out/items/{name}", array)
    with pytest.raises((ValueError, CheckpointError), match=message):
        import_tables("out", "back")
    assert not Path("back").exists()


def test_strings_are_refused_where_they_have_no_place():
    with pytest.raises(ValueError, match="has integer keys, and was given strings"):
        written("a/model", ["a"], key_type="integer", keep_strings=False)
    with pytest.raises(ValueError, match="keep_strings needs key_type='string'"):
        written("b/model", ["a"], key_type=None)
    with pytest.raises(TypeError, match="must be a str or bytes, not 7"):
        written("c/model", ["a"]).table("items").index().lookup(["a", 7])


def test_any_damaged_byte_of_a_file_with_strings_is_found():
    table = written("run/model", [b"first", b"second"]).table("items")
    (path,) = map(Path, table.files)
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :])
        with pytest.raises(CheckpointError, match="damaged"):
            table.verify()
