"""Graphs to dump, and the command that shows them."""

import contextlib
import io

from mx_rec.cli.main import main
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.optimizers.adagrad import create_hash_optimizer
from tests.support.models import loss_of, make_table


def two_lookups(make_iterator=tf.data.make_initializable_iterator):
    """All that leads to lookup `parsed` can move. Lookup `shifted` reads a variable."""
    table = make_table()
    texts = tf.data.Dataset.from_tensor_slices([["1", "2"], ["3", "4"]])
    ids = tf.strings.to_number(make_iterator(texts).get_next(name="batch"), tf.int64, name="parse")
    shift = tf.Variable(tf.constant(1, tf.int64), trainable=False, name="shift", use_resource=False)
    rows = [
        sparse_lookup(table, ids, name="parsed"),
        sparse_lookup(table, tf.add(tf.square(ids), shift, name="add"), name="shifted"),
    ]
    loss = tf.add(*map(loss_of, rows), name="loss")
    create_hash_optimizer(0.1).minimize(loss, var_list=[table.variable])


def graph_command(*arguments, status=0):
    """What it prints: to standard output if it works, and to standard error if not."""
    out, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        assert main(["graph", *map(str, arguments)]) == status, errors.getvalue()
    return (errors if status else out).getvalue()


def many_lookups(lookups=200, tables=20):
    """Lookup `field_1` shares the hash of `field_0`, and the keys of `field_7` read a variable."""
    made = [make_table(f"table_{index}") for index in range(tables)]
    row = {f"text_{index}": ["a", "b"] for index in range(lookups)}
    batch = tf.data.make_initializable_iterator(tf.data.Dataset.from_tensors(row)).get_next()
    shift = tf.Variable(tf.constant(1, tf.int64), trainable=False, name="shift", use_resource=False)
    hashes, losses = [], []
    for index in range(lookups):
        if index != 1:
            text = tf.strings.strip(batch[f"text_{index}"], name=f"strip_{index}")
            hashes.append(tf.strings.to_hash_bucket_fast(text, 1000, name=f"hash_{index}"))
        keys = tf.add(hashes[-1], shift, name="shifted") if index == 7 else hashes[-1]
        losses.append(loss_of(sparse_lookup(made[index % tables], keys, name=f"field_{index}")))
    create_hash_optimizer(0.1).minimize(tf.add_n(losses), var_list=[t.variable for t in made])
