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
