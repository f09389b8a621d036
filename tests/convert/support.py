"""Stock models, which run the same way with and without ConvertHook."""

import hashlib
from pathlib import Path

import numpy as np

from mx_rec.compat import tf

ROWS, DIM, STEPS = 300, 4, 5
SMALL_CACHE = {"min_rows": 100, "device_vocabulary_size": 40}


def embedding(name="v", shape=(ROWS, DIM), resource=True, **more):
    more.setdefault("initializer", tf.truncated_normal_initializer(stddev=0.5))
    return tf.get_variable(name, shape, use_resource=resource, **more)


def batches():
    """[4, 3] ids, many of them repeated."""
    ids = np.random.RandomState(0).zipf(1.2, [STEPS, 4, 3]) * 7 % ROWS
    dataset = tf.data.Dataset.from_tensor_slices(ids).repeat()
    return tf.data.make_one_shot_iterator(dataset).get_next()


def loss_of(*rows):
    scale = tf.get_variable("scale", initializer=1.5)
    return tf.add_n([tf.reduce_sum(tf.sin(scale * each + i)) for i, each in enumerate(rows)])


def trained(loss, optimizer=None):
    optimizer = optimizer or tf.train.AdagradOptimizer(0.3)
    return loss, optimizer.minimize(loss, tf.train.get_or_create_global_step())


def simple(resource=True, optimizer=None):
    rows = tf.nn.embedding_lookup(embedding(resource=resource), batches())
    return trained(loss_of(rows), optimizer)


def run(build, hook=None, restore=None, save=None, steps=STEPS):
    """The first of what `build` gives, in each step."""
    with tf.Graph().as_default():
        fetches = build()
        scaffold = tf.train.Scaffold()
        creator = tf.train.ChiefSessionCreator(scaffold, checkpoint_filename_with_path=restore)
        with tf.train.MonitoredSession(creator, [hook] if hook else []) as session:
            results = [session.run(fetches)[0] for _ in range(steps)]
            if save:
                Path(save).parent.mkdir(exist_ok=True)
                plain = session.run_step_fn(lambda step_context: step_context.session)
                scaffold.saver.save(plain, save, write_meta_graph=False)
    return np.array(results)


def digests(directory):
    files = Path(directory).glob("model.ckpt*.*")
    return {path.name: hashlib.sha1(path.read_bytes()).digest() for path in files if path.is_file()}


def served(directory, signature, output, **features):
    with tf.Graph().as_default(), tf.Session() as session:
        called = tf.saved_model.loader.load(session, ["serve"], directory).signature_def[signature]
        feeds = {called.inputs[name].name: value for name, value in features.items()}
        return session.run(called.outputs[output].name, feeds)
