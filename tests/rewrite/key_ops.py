"""Steps of key preprocessing. Each takes two int64 [batch] tensors and the batch, and gives one."""

import numpy as np

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from tests.rewrite.harness import vocabulary
from tests.support.models import make_table

_hash = tf.strings.to_hash_bucket_fast


def _row_sums(sparse, like):
    rows = tf.size(like, out_type=tf.int64)
    return tf.unsorted_segment_sum(sparse.values, sparse.indices[:, 0], rows)


def strings(a, b, batch):
    joined = tf.strings.join([tf.as_string(a), batch["words"]], "-")
    return _hash(tf.strings.regex_replace(joined, "w[0-4]", "x"), 100)


def parsing(a, b, batch):
    line = tf.strings.join([tf.as_string(a), batch["text"]], ",")
    left, right = tf.io.decode_csv(line, [tf.constant([0], tf.int64)] * 2)
    return left + right


def cross(a, b, batch):
    return _row_sums(tf.sparse.cross_hashed([a[:, None], b[:, None]], 100), a)


def vocabulary_table(a, b, batch):
    return vocabulary([str(n) for n in range(10)]).lookup(tf.as_string(a % 13))


def feature_column(a, b, batch):
    from tensorflow.python.feature_column import feature_column_v2 as columns

    words = columns.categorical_column_with_vocabulary_list("a", ["1", "2"], num_oov_buckets=3)
    crossed = columns.crossed_column([words, "b"], 100)
    features = columns.FeatureTransformationCache({"a": tf.as_string(a % 5), "b": b})
    return _row_sums(crossed.get_sparse_tensors(features, None).id_tensor, a)


def sparse(a, b, batch):
    words = tf.string_split(batch["words"])
    return a + _row_sums(
        tf.SparseTensor(words.indices, _hash(words.values, 9), words.dense_shape), a
    )


def ragged(a, b, batch):
    lists = tf.ragged.range(a % 4)
    return b + tf.reduce_sum(lists, axis=1)


def called_function(a, b, batch):
    inner = tf.function(lambda x: x * 3, autograph=False)
    return tf.function(lambda x, y: inner(x) + y, autograph=False)(a, b)


def cond(a, b, batch):
    def inner():
        return tf.cond(b[0] > 50, lambda: b + 1, lambda: tf.constant(7, tf.int64) + 0 * a)

    return tf.cond(tf.equal(a[0] % 2, 0), lambda: a * 2, inner)


def while_loop(a, b, batch):
    def body(i, x):
        return i + 1, (x * 3 + b) % 101

    return tf.while_loop(lambda i, x: i < a[0] % 4, body, [tf.constant(0, tf.int64), b])[1]


def map_fn(a, b, batch):
    return tf.map_fn(lambda x: x + b[0], a)


def asserted(a, b, batch):
    with tf.control_dependencies([tf.Assert(tf.reduce_all(b >= 0), [b])]):
        return a + 1


def large_constant(a, b, batch):
    return tf.gather(np.arange(5000, dtype=np.int64)[::-1], a)


MOVABLE = [
    strings,
    parsing,
    cross,
    vocabulary_table,
    feature_column,
    sparse,
    ragged,
    called_function,
    cond,
    while_loop,
    map_fn,
    asserted,
    large_constant,
]


def _offset(use_resource):
    start = tf.constant(3, tf.int64)
    return tf.Variable(start, trainable=False, use_resource=use_resource)


def ref_variable(a, b, batch):
    return a + _offset(False)


def variable_in_cond(a, b, batch):
    offset = _offset(True)
    return tf.cond(a[0] > 50, lambda: a + offset, lambda: a * 2)


def variable_in_loop(a, b, batch):
    offset = _offset(True)
    return tf.while_loop(lambda x: x[0] < 20, lambda x: [x + offset], [a])


def placeholder_with_default(a, b, batch):
    return tf.placeholder_with_default(a, [None])


def another_lookup(a, b, batch):
    table = make_table(tf.get_default_graph().unique_name("inner").replace("/", "_"))
    rows = sparse_lookup(table, a, is_grad=False)
    return tf.cast(tf.abs(rows[:, 0]) * 20, tf.int64)


def random(a, b, batch):
    return a + tf.random.uniform(tf.shape(a), 0, 9, tf.int64, seed=3)


def py_func(a, b, batch):
    return tf.reshape(tf.py_func(lambda x: x + 2, [a], tf.int64, stateful=False), [-1])


def random_in_function(a, b, batch):
    return tf.function(lambda x: random(x, x, None), autograph=False)(a)


STAYING = [
    ref_variable,
    variable_in_cond,
    variable_in_loop,
    placeholder_with_default,
    another_lookup,
    random,
    py_func,
    random_in_function,
]
