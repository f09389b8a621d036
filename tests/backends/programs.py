"""A program that uses every kind of op that a backend builds, and ways to look at its graph."""

from dataclasses import dataclass

import numpy as np
import pytest
from tensorflow.python.framework import kernels

from mx_rec.compat import tf
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.optimizers import for_tables
from mx_rec.optimizers.accumulation import AccumulatingOptimizer
from tests.support.accelerator import with_second_cpu
from tests.support.models import loss_of, make_table, started_session, zipf_batches
from tests.support.reference import OPTIMIZERS

STEPS = 6


def two_device_session():
    return started_session(with_second_cpu())


@dataclass
class Program:
    tables: list
    step: list  # The loss first.
    upkeep: list
    initializer: object

    @property
    def fields(self):
        return {field.op.name for table in self.tables for field in table.fields}


def build_program():
    """Fed by a dataset, and rewritten. Its batches differ in their number of distinct keys."""
    ids = zipf_batches(STEPS, (4, 3))
    ids[0], ids[1, 0] = 7, -1
    batches = {"ids": ids, "other": ids[::-1] + 1, "time": np.arange(STEPS)}
    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices(batches))
    batch = iterator.get_next()
    tf.add_to_collection(ASCEND_TIMESTAMP, batch["time"])
    first, second, third = tables = [make_table(name, tier="ddr") for name in "abc"]
    rule = {"access_and_evict_config": {"access_threshold": 2, "eviction_threshold": 3}}
    weights = tf.Variable(np.full((4, 3), 0.5, np.float32))
    by_row = tf.cast(batch["ids"] % 2, tf.float32)
    results = [
        sparse_lookup(first, batch["ids"], send_count=12, serving_default_value=0.5, **rule),
        sparse_lookup(first, tf.constant([1, 2, 3], tf.int64), **rule),  # Another group.
        sparse_lookup(second, batch["ids"], combiner="mean", weights=weights + by_row),
        sparse_lookup(second, batch["other"]),
        sparse_lookup(third, batch["other"]),
    ]
    loss = tf.add_n([loss_of(result) for result in results])
    adam = OPTIMIZERS["adam"][0]()
    adam.skip_non_finite = True
    optimizers = [
        adam,
        for_tables(tf.train.AdagradOptimizer(0.01)),
        AccumulatingOptimizer(OPTIMIZERS["ftrl"][0](), 2),
        tf.train.GradientDescentOptimizer(0.01),
    ]
    variables = [*(table.variable for table in tables), weights]
    pairs = zip(tf.gradients(loss, variables), variables)
    updates = [each.apply_gradients([pair]) for each, pair in zip(optimizers, pairs)]
    reads = [sparse_lookup(table, np.arange(20), is_train=False) for table in tables]
    modify_graph_and_start_emb_cache()
    with first.building():
        evict = first.sharding.evict(first.shard())
    upkeep = [reads, evict, [table.checkpoint.synced for table in tables]]
    return Program(tables, [loss, updates], upkeep, iterator.initializer)


def traced(session, fetches, feeds=None):
    metadata = tf.RunMetadata()
    options = tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE, output_partition_graphs=True)
    session.run(fetches, feeds, options, metadata)
    return metadata


def nodes_on(metadata, device):
    nodes = (node for graph in metadata.partition_graphs for node in graph.node)
    return [node for node in nodes if node.device.endswith(device)]


def lacking_on_gpu(ops):
    """The types of those for which TensorFlow has no GPU kernel."""

    def on_gpu(op_type):
        registered = kernels.get_registered_kernels_for_op(op_type).kernel
        return [kernel for kernel in registered if kernel.device_type in ("GPU", "DEFAULT")]

    def serves(kernel, op):
        attributes = op.node_def.attr
        return all(
            attributes[each.name].type in each.allowed_values.list.type
            for each in kernel.constraint
        )

    if not on_gpu("MatMul"):
        pytest.skip("this TensorFlow was built without GPU kernels")
    return {op.type for op in ops if not any(serves(k, op) for k in on_gpu(op.type))}


def ancestors(op):
    found, stack = {}, [op]
    while stack:
        op = stack.pop()
        if op not in found:
            found[op] = None
            stack += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return list(found)
