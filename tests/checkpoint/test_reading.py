"""mx_rec.saver.checkpoint: checkpoints with no model."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mx_rec.compat import tf
from mx_rec.saver.checkpoint import CheckpointError, TableWriter, open_checkpoint, write_checkpoint
from tests.checkpoint.helpers import KEYS, Job, contents
from tests.support.models import zipf_batches
from tests.support.reference import OPTIMIZERS, initial_rows

EXTREMES = [-(2**63), 2**63 - 1, 0, -2]


def written(prefix="model", keys=EXTREMES, dim=4, dense=None):
    rows, sums = np.random.RandomState(0).rand(2, len(keys), dim).astype(np.float32)
    with TableWriter(prefix, "items", dim, ["Adagrad_accumulator"]) as writer:
        writer.add(keys, rows, {"Adagrad_accumulator": sums})
        writer.add_history([5], [2], [77])
        return write_checkpoint(prefix, [writer.close()], dense).table("items"), rows, sums


def test_a_trained_table_is_described_streamed_and_looked_up():
    batches = zipf_batches()
    job = Job("adam", tier="ddr").train(batches)
    table = open_checkpoint(job.save()).table("items")
    assert (table.dim, table.size, table.shards) == (4, len(np.unique(batches)), 1)
    assert table.slots == ("LazyAdam_momentum", "LazyAdam_velocity")
    assert table.files == {path: os.path.getsize(path) for path in table.files}
    (chunk,) = table.chunks()
    assert_array_equal(chunk.rows, job.rows(chunk.keys))
    looked_up, found = table.index().lookup(KEYS)
    assert_array_equal(found, np.isin(KEYS, batches))
    assert_array_equal(looked_up.rows, job.rows())


def test_a_written_table_restores_and_trains_on_with_the_models_seed():
    table, rows, sums = written(dense={"global_step": np.int64(9)})
    assert (table.seed, table.clock, contents("model")[1]) == (None, 77, {5: (2, 77)})
    job = Job().restore("model")
    assert job.session.run(job.step) == 9
    step = OPTIMIZERS["adagrad"][1]
    new = initial_rows(job.table, [1])
    expected = [*step(rows, rows - 1, {"sum": sums}, 1), *step(new, new - 1, {}, 1)]
    keys = np.array([*EXTREMES, 1])
    np.testing.assert_allclose(job.train([keys]).rows(keys), expected, rtol=1e-5)


def test_a_table_larger_than_the_buffers_streams_in_chunks_and_verifies():
    table, rows, _ = written(keys=np.arange(3000), dim=1000)
    chunks, progress = list(table.chunks()), []
    assert max(chunk.rows.nbytes for chunk in chunks) <= 2**20
    assert_array_equal(np.concatenate([chunk.rows for chunk in chunks]), rows)
    table.verify(progress.append)
    assert len(progress) > 1 and sum(progress) == sum(table.files.values())

    (path,) = table.files
    with open(path, "r+b") as file:
        file.seek(-10, os.SEEK_END)
        file.write(b"damage")
    for read in (table.verify, table.index, lambda: list(table.chunks())):
        with pytest.raises(CheckpointError, match=os.path.basename(path)):
            read()


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def test_files_made_from_the_format_page_are_read():
    def file_of(number, *blocks):
        covered = stored = b"MXRECROW" + struct.pack("<IIQ", 1, 2, number)
        for block in blocks:
            covered += block
            stored += block + struct.pack("<I", crc32c(covered))
        Path(f"model.sparse/t-{number:016x}.rows").write_bytes(stored)
        return len(stored), f"{crc32c(covered):08x}"

    os.mkdir("model.sparse")
    base = file_of(1, struct.pack("<II3q6f", 1, 3, 7, 8, 9, *range(6)))
    change = file_of(
        2,
        struct.pack("<IIq2f", 1, 1, 8, 10, 11),
        struct.pack("<II3q", 2, 1, 8, 4, 50),
        struct.pack("<II2q", 3, 2, 8, 9),
    )
    manifest = (
        "format=mx_rec.table\nversion=1\nname=t\ndim=1\nslot=s\nhistory=1\nshards=1\nshard=0\nkeys=2\n"
        f"file={1:016x} {base[0]} 3 0 0 {base[1]}\nfile={2:016x} {change[0]} 1 1 2 {change[1]}\nend=t\n"
    )

    def read(text):
        entry = tf.constant(np.frombuffer(text.encode(), np.uint8))
        save = tf.raw_ops.SaveV2(
            prefix="./model", tensor_names=["t:0"], shape_and_slices=[""], tensors=[entry]
        )
        with tf.Session() as session:
            session.run(save)
        return contents("model", "t")

    records = {7: struct.pack("<2f", 0, 1), 8: struct.pack("<2f", 10, 11)}
    assert read(manifest) == (records, {8: (4, 50)})
    with pytest.raises(CheckpointError, match=r"version 99.*Upgrade"):
        read(manifest.replace("version=1", "version=99"))
    with pytest.raises(CheckpointError, match="bad name"):
        read(manifest.replace("slot=s", "slot=%ff"))


def test_every_way_to_name_a_checkpoint():
    job = Job()
    job.save("run/model", 1), job.save("run/model", 2)
    for path in ("run", "run/", "run/checkpoint", Path("run/model-2.index"), "run/model-2.sparse/"):
        assert open_checkpoint(path).prefix == "run/model-2"
    assert open_checkpoint("run/model-1").prefix == "run/model-1"
    Path("junk.index").write_text("not an index")
    os.mkdir("empty")
    for path in ("absent", "empty", "junk", "ram://run"):
        with pytest.raises(CheckpointError, match=path):
            open_checkpoint(path)
    written(dense={"bytes:0": np.zeros(3, np.uint8)})
    assert list(open_checkpoint("model").tables) == ["items"]
    with pytest.raises(CheckpointError, match="Its tables are: 'items'"):
        open_checkpoint("run").table("users")


@pytest.mark.parametrize(
    ("keys", "shape", "error", "message"),
    [
        ([1, -1], (2, 4), CheckpointError, "means no key"),
        ([1, 1], (2, 4), CheckpointError, "key 1 twice"),
        ([1.5, 2], (2, 4), ValueError, "int64"),
        ([1, 2], (2, 3), ValueError, "shape"),
    ],
)
def test_a_writer_refuses_bad_rows_and_leaves_no_file(keys, shape, error, message):
    with pytest.raises(error, match=message), TableWriter("model", "items", 4) as writer:
        writer.add(keys, np.zeros(shape))
    assert os.listdir("model.sparse") == []


def test_a_tables_name_cannot_leave_the_folder():
    with pytest.raises(CheckpointError, match="letters, digits"):
        TableWriter("model", "../items", 4)


def test_importing_it_does_not_import_tensorflow():
    code = "import sys, mx_rec.saver.checkpoint; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
