"""A frozen `top_k` that gives strings, as it is frozen and after updates."""

from pathlib import Path

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.saver.checkpoint import TableWriter, write_checkpoint
from mx_rec.saver.freeze import freeze
from tests.serving.support import serve
from tests.serving.test_updates import changes, export_from, served
from tests.support.models import make_table
from tests.support.words import ODD, words_of

WORDS = [*ODD[:-1], *words_of(range(100))]


def saved(prefix, numbers, keep_strings=True):
    """Word `i` has the score `i`."""
    with TableWriter(prefix, "items", 1, key_type="string", keep_strings=keep_strings) as writer:
        writer.add([WORDS[i] for i in numbers], np.reshape(numbers, [-1, 1]))
        return write_checkpoint(prefix, [writer.close()]).prefix


def words_table():
    return make_table(dim=1, key_dtype=tf.string, keep_strings=True)


def search(ids):
    table, queries = words_table(), tf.cast(ids[:, None], tf.float32)
    best = tf.cond(
        tf.size(ids) > 0, lambda: table.top_k(queries[0], 1)[1], lambda: tf.constant([""])
    )
    return {"words": table.top_k(queries, len(WORDS))[1], "best": best}


def assert_serves(outputs, numbers):
    ranked, missing = [WORDS[i] for i in sorted(numbers)], [b""] * (len(WORDS) - len(numbers))
    assert outputs["words"].tolist() == [ranked + missing, ranked[::-1] + missing]
    assert outputs["best"].tolist() == (ranked + missing)[:1]


@pytest.mark.releases
def test_a_frozen_search_gives_strings_and_a_lookup_holds_none():
    prefix = saved("run/0", range(50))
    freeze(export_from(prefix, search), "frozen", float16=True)
    assert_serves(serve("frozen", {"ids": [-1, 1]}), range(50))

    def lookup(ids):
        return {"rows": sparse_lookup(words_table(), tf.as_string(ids), is_train=False)}

    freeze(export_from(prefix, lookup, "other"), "plain")
    for folder, holds_text in [("frozen", True), ("plain", False)]:
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        assert any(WORDS[25] in path.read_bytes() for path in files) == holds_text


@pytest.mark.releases
def test_updates_bring_strings_and_take_them_away():
    old = saved("run/0", range(90))
    server = served(old, search)
    days = [range(1, 91), range(1, 91), [0, *range(40, 106)], []]
    for day, numbers in enumerate(days, 1):
        new = saved(f"run/{day}", numbers)
        assert server.apply(changes(new, old))
        assert_serves(server(ids=[-1, 1]), numbers)
        old = new
    with pytest.raises(ValueError, match="the changes have none"):
        server.apply(changes(saved("run/bare", [1], keep_strings=False), old))
    damaged = changes(saved("run/last", [0]), old)
    np.save(f"{damaged}/items/string-bytes.npy", np.uint8([98]))
    with pytest.raises(ValueError, match="strings of 'items' in the changes are damaged"):
        server.apply(damaged)
    assert_serves(server(ids=[-1, 1]), [])
