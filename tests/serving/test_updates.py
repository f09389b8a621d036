"""A loaded model that takes changes, against a fresh freeze and against rows that the test chose."""

import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.optimizers import adagrad
from mx_rec.saver.checkpoint import TableWriter, open_checkpoint, write_checkpoint
from mx_rec.saver.exporting import export_tables
from mx_rec.saver.freeze import freeze
from mx_rec.saver.importing import LAYOUTS
from mx_rec.saver.updates import apply_changes
from mx_rec.util.initialize import init
from tests.serving.support import KEYS, export, gather, make_checkpoint, rows_for, run_json, serve
from tests.support import forks
from tests.support.models import initialized_session, make_table, started_session

ROWS = rows_for(KEYS)


class Server:
    def __init__(self, directory):
        self.session = tf.Session(graph=tf.Graph())
        with self.session.graph.as_default():
            self.graph = tf.saved_model.load(self.session, ["serve"], directory)

    def __call__(self, key="serving_default", **inputs):
        signature = self.graph.signature_def[key]
        feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
        return self.session.run({name: out.name for name, out in signature.outputs.items()}, feeds)

    def apply(self, directory):
        return apply_changes((self.session, self.graph), directory)


def export_from(checkpoint, model, directory="export"):
    """`model` takes the ids, and gives the outputs."""
    with tf.Graph().as_default(), tf.Session() as session:
        ids = tf.placeholder(tf.int64, [None])
        outputs = model(ids)
        tf.train.Saver().restore(session, checkpoint)
        return export(session, {"ids": ids}, outputs, directory)


def served(checkpoint, model, **options):
    freeze(export_from(checkpoint, model), "served", updatable=True, **options)
    return Server("served")


def changes(new, old, layout="numpy", **options):
    out, since = f"changes-{len(list(Path().glob('changes-*')))}", open_checkpoint(old)
    export_tables(open_checkpoint(new), out, LAYOUTS[layout], since=since, **options)
    return out


def bits(outputs):
    return {name: (value.shape, value.tobytes()) for name, value in outputs.items()}


def lookup(ids):
    return {"rows": sparse_lookup(make_table(), ids, is_train=False, serving_default_value=9.0)}


@pytest.mark.parametrize("encoding", ["float16", pytest.param("int8", marks=pytest.mark.releases)])
def test_any_run_of_changes_gives_the_bits_of_a_fresh_freeze(encoding):
    random, options = np.random.RandomState(0), {encoding: True}
    every = np.concatenate([KEYS, np.arange(100, 3000)])
    asked, is_held = np.append(every, -1), random.rand(len(every)) < 0.8
    rows = rows_for(every)
    old = make_checkpoint("run/0", items=(every[is_held], rows[is_held]))
    server = served(old, lookup, **options)
    # Small changes stay in the newest level, and the others sink. Then the table empties and refills.
    for day, count in enumerate([250, 3, 0, 2, 30, 200, 1, "all", 2500, 150, 1], 1):
        if count == "all":
            is_held[:] = False
        else:
            touched = np.append(random.choice(len(every), count), random.choice(len(KEYS), 3))
            scales = 10.0 ** random.choice([-42, -33, -7, -5, 0, 3], (len(touched), 1))
            rows[touched] = rows_for(touched, seed=day) * scales
            is_held[touched] = random.rand(len(touched)) < 0.7
        new = make_checkpoint(f"run/{day}", items=(every[is_held], rows[is_held]))
        assert server.apply(changes(new, old))
        old, exact = new, gather(every[is_held], rows[is_held], asked, 9.0)
        steps = {"float16": 2.0**-11, "int8": 2.0**-7}[encoding]
        allowed = steps * np.abs(exact).max(1, keepdims=True) + 1e-7
        assert (np.abs(server(ids=asked)["rows"] - exact) <= allowed).all(), day
    freeze(export_from(old, lookup, "last"), "fresh", **options)
    assert bits(server(ids=asked)) == bits(serve("fresh", {"ids": asked}))
    assert server(ids=[])["rows"].shape == (0, 4)


def every_kind_of_read(ids, is_train=False):
    items, words = make_table(tier="ddr"), make_table("words", 2, key_dtype=tf.string)
    start = tf.random_normal_initializer(seed=2)
    halves = tf.fixed_size_partitioner(2)
    kernel = tf.get_variable("kernel", [4, 2], initializer=start, partitioner=halves)
    small = tf.get_variable("small", [5, 2], initializer=start, use_resource=True)
    bias = tf.get_variable("bias", [2], initializer=start, use_resource=False)
    scale = tf.get_variable("scale", [], initializer=tf.ones_initializer(), use_resource=True)
    rows = tf.matmul(sparse_lookup(items, ids, is_train=is_train), kernel) * scale + bias
    rows += tf.gather(small, ids % 5) + sparse_lookup(words, tf.as_string(ids), is_train=is_train)
    if is_train:
        return rows

    def add(i, total):
        row = sparse_lookup(items, ids[i], is_train=False)[:2] + tf.gather(small, i % 5) * bias
        return i + 1, total + tf.cond(i > 0, lambda: row * scale, lambda: row)

    unsaved = sparse_lookup(make_table("unsaved", is_save=False), ids, is_train=False)
    loop = tf.while_loop(lambda i, _: tf.cast(i, tf.float32) < 3 + 0 * scale, add, [0, tf.zeros(2)])
    skipped = tf.cond(tf.size(ids) < 0, lambda: small * 2, lambda: tf.zeros([5, 2]))
    best = dict(zip(["scores", "best"], items.top_k(tf.transpose(kernel), 400)))
    return {
        "rows": rows,
        "loop": loop[1],
        "skipped": skipped,
        "bias": bias,
        "none": unsaved,
        **best,
    }


def train_days(days):
    """Gives a checkpoint of each. A day has twelve keys, of which half are new."""
    ids = tf.placeholder(tf.int64, [None])
    loss = tf.nn.l2_loss(every_kind_of_read(ids, True) - 1)
    make_table("unsaved", is_save=False)
    dense = tf.train.GradientDescentOptimizer(0.01).minimize(
        loss, var_list=tf.trainable_variables()
    )
    tables = [v for v in tf.global_variables() if v.op.name in ("items", "words")]
    sparse = adagrad.create_hash_optimizer(0.1).minimize(loss, var_list=tables)
    saver, saved = tf.train.Saver(), []
    with started_session() as session:
        for first in range(100, 400, 20):
            session.run(sparse, {ids: np.arange(first, first + 20)})
        for day in range(days):
            session.run([dense, sparse], {ids: np.arange(12) + 6 * day})
            saved.append(saver.save(session, "run/model", day))
    return saved


@pytest.mark.releases
def test_a_trained_model_follows_its_checkpoints_from_their_increments_alone(control_flow, capsys):
    init(incremental_saves=5)
    saved, asked = train_days(4), np.arange(150)
    export_from(saved[0], every_kind_of_read)
    run_json(capsys, "freeze", "export", "served", "--updatable")
    freeze(export_from(saved[-1], every_kind_of_read, "last"), "fresh")
    for table in open_checkpoint(saved[0]).tables.values():
        for path in table.files:  # The later checkpoints link to these, and they must go unread.
            os.truncate(path, 0)

    server = Server("served")
    before = server(ids=asked)
    done = run_json(capsys, "checkpoint", "export", saved[1], "first", "--since", saved[0])
    assert (done["tables"]["items"]["keys"], done["dense_variables"]) == (12, 4)
    assert server.apply("first") and server.apply(changes(saved[3], saved[1]))
    after = server(ids=asked)
    assert bits(after) == bits(serve("fresh", {"ids": asked}))
    assert all((after[name] != before[name]).any() for name in ("rows", "loop", "bias", "best"))


STOCK_SERVER = """
import json, sys
import numpy as np, tensorflow as tf

model = tf.saved_model.load("served")
held = model.signatures["mx_rec_versions"]()
steps = json.load(open("changes-0/mx-rec-changes.json"))
order = [steps[kind][n.decode()] for kind in ("tables", "variables") for n in held[kind].numpy()]
inputs = {end: [step[end] for step in order] for end in ("since", "until")}
inputs["seeds"] = [step["seed"] for step in order[:2]]
for i, table in enumerate(held["tables"].numpy()):
    for name, file in (("keys", "keys"), ("rows", "rows"), ("evicted", "evicted-keys")):
        inputs[f"{name}_{i}"] = np.load(f"changes-0/{table.decode()}/{file}.npy")
inputs["variable_0"] = np.load("changes-0/" + order[-1]["file"])[None]
other = tf.saved_model.load("served")
assert model.signatures["mx_rec_update"](**{k: tf.constant(v) for k, v in inputs.items()})["applied"]
for each, day in ((model, 2), (other, 1)):
    outputs = each.signatures["serving_default"](ids=tf.constant([0], tf.int64))
    assert all((value.numpy() == day).all() for value in outputs.values()), outputs
assert not [name for name in sys.modules if name.startswith(("mx_rec", "mxrec"))]
"""


def day_of(day, keys=8):
    """Every value of this checkpoint is `day`."""
    table = (np.arange(keys), np.full((keys, 4), day, np.float32))
    dense = {"day": np.full(3, day, np.float32)}
    return make_checkpoint(f"run/{day}", dense, items=table, users=table)


def reads_far_apart(ids):
    """Each read waits for the one before, and for some work."""
    items, users = make_table(), make_table("users")
    day, outputs = tf.get_variable("day", [3], use_resource=True), {}
    for name in ("items", "day", "users", "items again"):
        with tf.control_dependencies(list(outputs.values())):
            work = tf.reduce_sum(tf.random.uniform([20000], seed=0))
        with tf.control_dependencies([work]):
            table, keys = users if name == "users" else items, tf.identity(ids)
            read = day.read_value() if name == "day" else sparse_lookup(table, keys, is_train=False)
        outputs[name] = read
    return outputs


@pytest.mark.skipif(tf.VERSION.startswith("1."), reason="needs TensorFlow 2's loader")
@pytest.mark.smoke
def test_a_process_without_mx_rec_calls_the_signatures_itself():
    freeze(export_from(day_of(1), reads_far_apart), "served", updatable=True)
    changes(day_of(2), "run/1")
    subprocess.run([*forks.python(), "-c", STOCK_SERVER], check=True)


def test_a_request_sees_one_version_while_several_threads_update():
    saved = [day_of(day) for day in range(9)]
    server, is_over = served(saved[0], reads_far_apart), threading.Event()
    shipped = [changes(new, old) for old, new in zip(saved, saved[1:])]
    answered = threading.Semaphore(0)

    def ask():
        seen = []
        try:
            while not is_over.is_set():
                values = np.concatenate([v.ravel() for v in server(ids=np.arange(8)).values()])
                seen.append(np.unique(values).tolist())
                answered.release()
        finally:
            for _ in range(100):
                answered.release()
        return seen

    with ThreadPoolExecutor(5) as threads:
        clients = [threads.submit(ask) for _ in range(3)]
        try:
            for directory in shipped:
                answered.acquire()
                assert sorted(threads.map(server.apply, [directory] * 2)) == [False, True]
        finally:
            is_over.set()
    for seen in (client.result() for client in clients):
        assert all(len(values) == 1 for values in seen) and seen == sorted(seen)
    assert server(ids=[0])["day"].tolist() == [8] * 3


def test_changes_that_do_not_follow_or_are_damaged_change_nothing():
    saved = [day_of(day) for day in range(4)]
    server = served(saved[0], reads_far_apart, float16=True)
    first, second, third = (changes(new, old) for old, new in zip(saved, saved[1:]))

    def refused(directory, reason, error=ValueError):
        before = server(ids=np.arange(9))
        with pytest.raises(error, match=reason):
            server.apply(directory)
        assert bits(server(ids=np.arange(9))) == bits(before)

    refused(second, "take table 'items' from version .* Apply any that were skipped")
    assert server.apply(first) and not server.apply(first) and server.apply(second)
    refused(first, "do not fit the model")
    refused(changes(saved[3], saved[2], tables=["items"]), "lack the table 'users'")
    refused(changes(saved[3], saved[2], "rec-sdk"), "--format numpy")
    refused(changes(day_of(70000), saved[2]), "table .* have a value that does not fit: float16")
    export_tables(open_checkpoint(saved[3]), "whole", LAYOUTS["numpy"])
    refused("whole", "holds whole tables")
    refused("nowhere", "not a directory", FileNotFoundError)

    steps = json.loads(Path(third, "mx-rec-changes.json").read_text())
    outside = {"day": {**steps["variables"]["day"], "file": "../x.npy"}}
    for file, content, reason in (
        ("users/rows.npy", np.zeros((8, 4), np.float32), "'users/rows.npy' of the changes is dam"),
        ("items/keys.npy", np.arange(8.0), "is damaged"),
        ("items/evicted-keys.npy", "", "not a whole .npy file"),
        ("mx-rec-dense/0.npy", np.zeros(3, np.float32), "is damaged"),
        ("mx-rec-changes.json", "[]", "Cannot read"),
        ("mx-rec-changes.json", json.dumps({**steps, "version": 2}), "has version 2"),
        (
            "mx-rec-changes.json",
            json.dumps({**steps, "variables": outside}),
            "not in its directory",
        ),
    ):
        shutil.rmtree("copy", ignore_errors=True)
        path = Path(shutil.copytree(third, "copy"), file)
        path.write_text(content) if isinstance(content, str) else np.save(path, content)
        refused("copy", reason)

    # The signature makes its own checks, for servers that call it themselves.
    good = {"since": server("mx_rec_versions")["versions"], "until": ["x"] * 3, "seeds": ["", ""]}
    for i in range(2):
        good.update({f"keys_{i}": [1, 2], f"rows_{i}": np.ones((2, 4)), f"evicted_{i}": [3]})
    good["variable_0"] = np.ones((1, 3))
    for wrong, reason in (
        ({"since": [*good["since"][:2], "x"]}, "differs in: day"),
        ({"keys_1": [2, 2]}, "users have a key twice"),
        ({"evicted_0": [2]}, "items have a key twice"),
        ({"keys_0": [-1, 2]}, "key -1"),
        ({"keys_0": [1]}, "not one row for each key"),
        ({"variable_0": np.ones((0, 3))}, "one new value of each of: day"),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match=reason):
            server("mx_rec_update", **{**good, **wrong})
    assert server.apply(third)
    assert {value.max() for value in server(ids=np.arange(8)).values()} == {3}

    freeze("export", "plain")
    with pytest.raises(ValueError, match="Freeze its export with --updatable"):
        Server("plain").apply(first)
    with pytest.raises(TypeError, match="It got a Session"):
        apply_changes(server.session, first)


def test_a_table_keeps_its_id_until_a_row_may_have_changed():
    ids, table = tf.placeholder(tf.int64, [None]), make_table()
    train = adagrad.create_hash_optimizer(0.1).minimize(tf.reduce_sum(sparse_lookup(table, ids)))
    read, saver = sparse_lookup(table, ids, is_train=False), tf.train.Saver()

    def saved_id(name):
        return open_checkpoint(saver.save(session, f"run/{name}")).table("items").rows_id

    with started_session() as session:
        session.run(train, {ids: KEYS})
        first = saved_id("first")
        session.run(read, {ids: KEYS})
        assert saved_id("same") == first
        session.run(train, {ids: KEYS[:1]})
        assert saved_id("trained") != first
        saver.restore(session, "run/same")
        assert saved_id("restored") == first
        session.run(tf.global_variables_initializer())
        assert saved_id("emptied") != first


def test_rows_that_a_raised_threshold_hides_come_and_go():
    def save(name, counts, least):
        state = {"access_threshold": least, "hidden_below": least}
        with TableWriter(f"run/{name}", "items", 4, state=state) as writer:
            writer.add(KEYS[:3], ROWS[:3])
            writer.add_history(KEYS[:3], np.array(counts), np.zeros(3, np.int64))
            write_checkpoint(f"run/{name}", [writer.close()])
        return f"run/{name}"

    os.mkdir("run")
    old, new = save("old", [1, 2, 5], 2), save("new", [3, 2, 5], 3)
    server = served(old, lookup)
    assert bits(server(ids=KEYS)) == bits({"rows": gather(KEYS[1:3], ROWS[1:3], KEYS, 9.0)})
    assert server.apply(changes(new, old))
    assert bits(server(ids=KEYS)) == bits({"rows": gather(KEYS[:3:2], ROWS[:3:2], KEYS, 9.0)})


@pytest.mark.parametrize(
    "state, reason",
    [
        (lambda: tf.Variable(0, use_resource=True).assign_add(1), "to the AssignAddVariableOp"),
        (lambda: tf.Variable(0, use_resource=False).assign_add(1), "to the AssignAdd op"),
        (lambda: tf.Variable("text"), "only variables of NumPy's types of number"),
        (
            lambda: tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, 0, -1, -2).size(),
            "MutableDenseHashTableV2",
        ),
    ],
)
def test_state_that_changes_cannot_carry_is_refused(state, reason):
    ids = tf.placeholder(tf.int64, [None])
    outputs = {**lookup(ids), "state": tf.identity(state())}
    with initialized_session() as session:
        export(session, {"ids": ids}, outputs)
    with pytest.raises(ValueError, match=reason):
        freeze("export", "served", updatable=True)
    assert not os.path.exists("served")
