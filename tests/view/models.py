"""Graphs to dump, and the command that shows them."""

import contextlib
import io

from mx_rec.cli.main import main
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.hooks import LookupSubgraphSlicerHook, OrphanLookupKeySlicerHook
from mx_rec.optimizers.adagrad import create_hash_optimizer
from mx_rec.util.initialize import init
from tests.rewrite.harness import dataset, one_shot_batch, parsed, train_op, trained, vocabulary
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


def _shared_hash():
    """A hash that one lookup has in the dataset, and that the step needs for the others."""
    batch = one_shot_batch()
    hashed = tf.strings.to_hash_bucket_fast(batch["text"], 50, name="hash")
    shift = tf.Variable(tf.constant(1, tf.int64), trainable=False, name="shift")
    alone, merged = make_table("alone"), make_table("merged", enable_merge=True)
    pairs = [(alone, hashed), (merged, hashed + shift), (merged, hashed * 2)]
    pairs.append((make_table("beside", enable_merge=True), batch["id"]))
    train_op(tf.add_n([loss_of(sparse_lookup(table, keys)) for table, keys in pairs]))


def _captures_and_asserts():
    init(max_steps=3)
    iterator = tf.data.Iterator.from_structure(
        tf.data.get_output_types(dataset()), tf.data.get_output_shapes(dataset())
    )
    for seed in (0, 1):
        iterator.make_initializer(dataset(seed))
    batch = iterator.get_next()
    words = tf.strings.split(batch["words"])
    ids = tf.SparseTensor(words.indices, vocabulary(["w1"]).lookup(words.values), words.dense_shape)
    check = tf.Assert(tf.size(batch["id"]) > tf.cast(0.0, tf.int32), ["empty"])
    with tf.control_dependencies([check]):
        keys = batch["id"] + tf.placeholder_with_default(tf.constant(0, tf.int64), [])
    bags = sparse_lookup(make_table("words"), ids, combiner="mean")
    train_op(loss_of(bags) + loss_of(sparse_lookup(make_table(), keys)))


def _string_handle():
    iterators = [tf.data.make_one_shot_iterator(dataset())]
    iterators.append(tf.data.make_initializable_iterator(dataset(1)))
    for iterator in iterators:
        iterator.string_handle()
    types, shapes = tf.data.get_output_types(dataset()), tf.data.get_output_shapes(dataset())
    handle = tf.placeholder(tf.string, [])
    trained(parsed(tf.data.Iterator.from_string_handle(handle, types, shapes).get_next()))


def _optional():
    iterator = tf.data.make_initializable_iterator(dataset())
    trained(parsed(tf.data.experimental.get_next_as_optional(iterator).get_value()))


def _two_modes_and_a_chain():
    table = make_table()
    first = sparse_lookup(table, parsed(one_shot_batch()))
    second = sparse_lookup(make_table("next"), tf.argmax(first, 1))
    train_op(loss_of(first) + loss_of(second))
    ids = parsed(one_shot_batch(dataset(1)))
    sparse_lookup(table, ids, is_train=False, serving_default_value=0.0)
    sparse_lookup(table, -ids, is_train=False)


def _slicers():
    ids = one_shot_batch()["id"] + tf.random_uniform([], 0, 5, tf.int64)
    orphan = sparse_lookup(make_table("orphan"), tf.range(3, dtype=tf.int64))
    train_op(loss_of(sparse_lookup(make_table(), ids)) + loss_of(orphan))
    LookupSubgraphSlicerHook(["RandomUniformInt"]).begin()
    OrphanLookupKeySlicerHook().begin()


def _left_alone():
    iterator = tf.data.make_initializable_iterator(dataset())
    iterator.get_next()
    orphan = sparse_lookup(make_table("orphan"), tf.range(3, dtype=tf.int64))
    train_op(loss_of(sparse_lookup(make_table(), parsed(iterator.get_next()))) + loss_of(orphan))


# Each builds in the default graph, and leaves the rewrite to its caller.
MODELS = {
    build.__name__.lstrip("_"): build
    for build in [
        _shared_hash,
        _captures_and_asserts,
        _string_handle,
        _optional,
        _two_modes_and_a_chain,
        _slicers,
        _left_alone,
    ]
}


def staged_lookup():
    """On an accelerator its swaps are staged."""
    keys = tf.data.make_initializable_iterator(dataset()).get_next()["id"]
    train_op(loss_of(sparse_lookup(make_table(), keys, name="items")))
