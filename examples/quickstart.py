import numpy as np
import tensorflow.compat.v1 as tf

from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.optimizers.adagrad import create_hash_optimizer

tf.disable_eager_execution()
items = np.random.RandomState(0).zipf(1.2, 100_000) % 50_000
clicks = (items % 3 == 0).astype(np.float32)
dataset = tf.data.Dataset.from_tensor_slices((items.astype(str), clicks)).batch(500)
iterator = tf.data.make_initializable_iterator(dataset)
item_text, label = iterator.get_next()

# 1,000 rows stay on the device. The rest live in host memory, and swap in as batches need them.
start = tf.random_normal_initializer(stddev=0.01, seed=0)
table = create_table(
    tf.int64, 8, "items", start, device_vocabulary_size=1_000, host_vocabulary_size=50_000
)
rows = sparse_lookup(table, tf.strings.to_number(item_text, tf.int64))
loss = tf.losses.sigmoid_cross_entropy(label, tf.reduce_sum(rows, axis=1))
train = create_hash_optimizer(learning_rate=5.0).minimize(loss, var_list=[table.variable])

modify_graph_and_start_emb_cache()  # Moves the parsing and deduplication of keys into the dataset.

with tf.Session() as session:
    session.run([tf.global_variables_initializer(), iterator.initializer])
    losses = [session.run([loss, train])[0] for _ in range(200)]
    print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f}, {table.size()} keys")
