import contextlib
import logging
import os
import subprocess
import sys

import numpy as np

from mx_rec import mode
from mx_rec.compat import tf
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.log import logger
from mx_rec.optimizers.gradient_descent import create_hash_optimizer
from tests.distributed.jobs import ROOT

RUN = [sys.executable, "-m", "mx_rec.cli", "run"]


def environment(*paths, **variables):
    """This process's, outside the mode, with the checkout and `paths` to import from."""
    switches = (mode.REC_SDK_VARIABLE, mode.EMULATE_VARIABLE)
    kept = {name: value for name, value in os.environ.items() if name not in switches}
    return {**kept, "PYTHONPATH": os.pathsep.join(map(str, [*paths, ROOT])), **variables}


def finished(command, **options):
    options = {"env": environment(), "input": "", **options}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def card_config(iterations):
    config = tf.ConfigProto()
    entry = config.graph_options.rewrite_options.custom_optimizers.add(name="NpuOptimizer")
    entry.parameter_map["enable_data_pre_proc"].b = True
    entry.parameter_map["iterations_per_loop"].i = iterations
    return config


def keys_one_by_one(count):
    return tf.data.Dataset.from_tensor_slices(np.arange(count)[:, None])


def table_step(keys):
    """A table, and the op that trains it on these keys or this dataset of them."""
    if not isinstance(keys, tf.Tensor):
        keys = tf.data.make_one_shot_iterator(keys).get_next()
    table = create_table(tf.int64, 2, "t", tf.ones_initializer(), device_vocabulary_size=64)
    loss = tf.reduce_sum(sparse_lookup(table, keys))
    return table, tf.group(create_hash_optimizer(0.25).minimize(loss, var_list=[table.variable]))


@contextlib.contextmanager
def logged_warnings():
    """The list of mx_rec's warnings inside."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
