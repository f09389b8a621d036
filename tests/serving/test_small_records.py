"""The tools for saved tables, on 16-bit rows and row-wise slots."""

import json
from pathlib import Path

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.saver.checkpoint import CheckpointError, TableWriter, open_checkpoint, write_checkpoint
from mx_rec.saver.editing import edit_checkpoint
from mx_rec.saver.freeze import freeze
from tests.serving.support import KEYS, by_key, contents, refusal, rows_for, run, run_json
from tests.serving.test_updates import Server, bits, changes, export_from
from tests.support.models import make_table
from tests.support.rounding import nearest

ROWS = rows_for(KEYS, 5)
ROWS[0, :3] = 2e-7, -0.0, 1 + 2**-8  # Subnormal in float16, and a tie in bfloat16.
SLOTS = {"my_sum": rows_for(KEYS, 1, seed=1), "my_mean": rows_for(KEYS, 5, seed=2)}


def write(prefix, dtype, rows=ROWS, slots=SLOTS):
    options = {"row_wise_slots": [name for name in slots if slots[name].shape[1] == 1]}
    options.update(value_dtype=dtype, state={"updates": 7})
    with TableWriter(prefix, "items", 5, list(slots), **options) as writer:
        writer.add(KEYS, rows, slots)
        return write_checkpoint(prefix, [writer.close()]).prefix


def assert_holds(prefix, rows, keys=KEYS, slots=SLOTS):
    assert contents(prefix, "items") == by_key(keys, rows)
    for name, values in slots.items():
        assert contents(prefix, "items", name) == by_key(keys, values)


@pytest.mark.parametrize(
    ("layout", "dtype"), [("numpy", tf.bfloat16), ("parquet", np.float16), ("rec-sdk", "bfloat16")]
)
def test_a_round_trip_keeps_the_type_and_the_bits(capsys, layout, dtype):
    prefix, name = write("run/model", dtype), tf.as_dtype(dtype).name
    assert_holds(prefix, nearest(ROWS, name))
    run_json(capsys, "checkpoint", "export", "run", "out", "--format", layout, "--training-state")
    assert json.loads(Path("out/mx-rec-export.json").read_text())["version"] == 2
    run_json(capsys, "checkpoint", "import", "out", "back")
    assert run_json(capsys, "checkpoint", "diff", "run", "back")["same"]
    assert run_json(capsys, "checkpoint", "verify", "back")["ok"]
    facts = run_json(capsys, "checkpoint", "info", "back")["tables"]["items"]
    assert (facts["value_dtype"], facts["row_wise_slots"]) == (name, ["my_sum"])
    assert facts["state"] == {"updates": 7}
    assert all(
        word in run(capsys, "checkpoint", "info", "back")[1] for word in (name, "(row-wise)")
    )


def test_float32_is_written_as_earlier_releases_read_it(capsys):
    prefix = write("run/model", "float32", slots={})
    assert b"\nversion=2\n" in open_checkpoint(prefix).table("items").manifest
    run_json(capsys, "checkpoint", "export", "run", "out")
    described = json.loads(Path("out/mx-rec-export.json").read_text())
    assert described["version"] == 1 and "value_dtype" not in described["tables"]["items"]


def test_arrays_from_elsewhere_may_have_one_value_a_key(capsys):
    pandas = pytest.importorskip("pandas")
    Path("in/items").mkdir(parents=True)
    columns = {"key": KEYS, "row": list(ROWS), "slot-my_sum": SLOTS["my_sum"][:, 0]}
    for file, values in zip(("keys", "rows", "slot-my_sum"), columns.values()):
        np.save(f"in/items/{file}", values)
    pandas.DataFrame(columns).to_parquet("items.parquet")
    for source in ("in", "items.parquet"):
        prefix = run_json(capsys, "checkpoint", "import", source, f"from-{source}")["prefix"]
        assert_holds(prefix, ROWS, slots={"my_sum": SLOTS["my_sum"]})


def test_an_export_that_disagrees_with_its_description_is_refused(capsys):
    write("run/model", "float16")
    run_json(capsys, "checkpoint", "export", "run", "out", "--training-state")
    np.save("out/items/rows.npy", ROWS * 1e6)
    assert "too large for float16" in refusal(capsys, "checkpoint", "import", "out", "back")
    np.save("out/items/slot-my_sum.npy", ROWS)
    assert "my_sum (row-wise)" in refusal(capsys, "checkpoint", "import", "out", "back")
    path = Path("out/mx-rec-export.json")
    path.write_text(path.read_text().replace("float16", "half"))
    assert "value_dtype is not known" in refusal(capsys, "checkpoint", "import", "out", "back")


def test_diff_tells_types_and_shapes_apart(capsys):
    write("old/model", "float32")
    write("new/model", "bfloat16", slots={**SLOTS, "my_sum": ROWS})
    found = run_json(capsys, "checkpoint", "diff", "old", "new", code=1)["tables"]["items"]
    assert found["max_abs_change"] == np.abs(ROWS - nearest(ROWS, "bfloat16")).max()
    assert found["slots_changed"] == 0 and found["other"] == [
        "dtype: float32 -> bfloat16",
        "slots: ['my_mean', 'my_sum (row-wise)'] -> ['my_mean', 'my_sum']",
    ]


def test_edits_round_to_the_tables_type_and_can_change_it(capsys):
    prefix, rows = write("run/model", "float32"), nearest(ROWS, "bfloat16")
    run_json(capsys, "checkpoint", "edit", "run", "--dtype", "items=bfloat16")
    assert_holds(prefix, rows)
    assert "must be float32, b" in refusal(
        capsys, "checkpoint", "edit", "run", "--dtype=items=int8"
    )
    same = edit_checkpoint(
        "run", assign={"items": (KEYS, ROWS)}, value_dtype={"items": tf.bfloat16}
    )
    assert not same.checkpoints[prefix]["items"].changed

    given = np.float32([[0.1] * 6, [1e6] * 6])
    edit_checkpoint("run", assign={"items": ([7, 99], given)}, resize={"items": 6})
    keys, rows = [*KEYS, 99], np.pad(rows, [(0, 1), (0, 1)])
    rows[[0, -1]] = nearest(given, "bfloat16")
    slots = {name: np.pad(v, [(0, 1), (0, int(name == "my_mean"))]) for name, v in SLOTS.items()}
    assert_holds(prefix, rows, keys, slots)

    with pytest.raises(CheckpointError, match=r"Key 99 of table 'items' .* too large for float16"):
        edit_checkpoint("run", value_dtype={"items": "float16"})
    assert_holds(prefix, rows, keys, slots)
    rows[-1] = 0.3
    edit_checkpoint("run", value_dtype={"items": "float16"}, assign={"items": ([99], rows[-1:])})
    assert_holds(prefix, nearest(rows, "float16"), keys, slots)


@pytest.mark.releases
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_frozen_table_keeps_its_values_and_its_size_through_updates(capsys, dtype):
    def model(ids):
        table = make_table(dim=5, value_dtype=tf.as_dtype(dtype))
        return {"rows": sparse_lookup(table, ids, is_train=False)}

    first = write("a/model", dtype)
    (frozen,) = freeze(export_from(first, model), "served", updatable=True)
    assert (frozen.dtype, frozen.bytes, frozen.max_abs_error) == (dtype, 10 * (12 + 2 * 5), 0)
    server = Server("served")
    assert bits(server(ids=KEYS)) == bits({"rows": nearest(ROWS, dtype)})
    with pytest.raises(ValueError, match=f"its rows are {dtype}. Freeze a new export"):
        server.apply(changes(write("b/model", "float32"), first))
    assert server.apply(changes(write("c/model", dtype, -3 * ROWS), first))
    assert bits(server(ids=KEYS)) == bits({"rows": nearest(-3 * ROWS, dtype)})
    assert "comes with a model" in refusal(
        capsys, "checkpoint", "edit", "export", "--dtype=items=float32"
    )
