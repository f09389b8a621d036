"""A random program as a graph, under one placement."""

import numpy as np

from mx_rec.compat import tf
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.core.feature_process import EvictHook
from mx_rec.graph import GraphModifierHook
from mx_rec.optimizers import AccumulatingOptimizer, for_tables
from mx_rec.util import get_rank_id, get_rank_size, import_host_pipeline_ops, init
from tests.support.reference import OPTIMIZERS


class Model:
    """It builds in the default graph, and opens a session, from `checkpoint` if there is one."""

    def __init__(self, program, placement, checkpoint=None):
        init(**placement.settings)
        self.first, self.threshold = tf.placeholder(tf.int64, []), tf.placeholder(tf.int64, [])
        inputs = [tf.data.make_initializable_iterator(_batches(program, self.first)) for _ in "te"]
        self.rewind, self.rewind_evaluation = (each.initializer for each in inputs)
        self.batch, evaluated = (each.get_next() for each in inputs)
        tf.add_to_collection(ASCEND_TIMESTAMP, self.batch["time"])
        self._zero, step = tf.Variable(np.int64(0), False), tf.train.create_global_step()
        self.tables, self.reads, self.set_thresholds, self.train = {}, {}, [], []
        self.loss = self.evaluation_loss = 0.0
        for spec in program.tables:
            start = tf.random_normal_initializer(stddev=0.3, seed=program.seed)
            more = dict(
                placement.tables[spec.name], padding_keys=spec.padding, value_dtype=spec.dtype
            )
            table = self.tables[spec.name] = create_table(
                tf.int64, spec.dim, spec.name, start, **more
            )
            for lookup in spec.lookups:
                self.loss += self._loss(spec, lookup, self.batch, True)
                self.evaluation_loss += self._loss(spec, lookup, evaluated, False)
            self.reads[spec.name] = sparse_lookup(table, np.int64(program.keys), is_train=False)
            if spec.admit:
                ops = import_host_pipeline_ops()
                self.set_thresholds.append(ops.set_threshold(self.threshold, spec.name))
        variables = [table.variable for table in self.tables.values()]
        for spec, *pair in zip(program.tables, tf.gradients(self.loss, variables), variables):
            optimizer = _optimizer(spec.optimizer, program.micro_batches)
            counter = None if self.train else step
            if placement.rewrite and program.seed % 2 == 1:  # A wide row's update then sums too.
                self.train.append(optimizer.minimize(self.loss, counter, var_list=pair[1:]))
            else:
                self.train.append(optimizer.apply_gradients([pair], counter))
        self.saver, self.new_round = (
            tf.train.Saver(max_to_keep=None),
            tf.local_variables_initializer(),
        )
        hooks = [GraphModifierHook(modify_graph=placement.rewrite)]
        if any(spec.expire for spec in program.tables):
            hooks.append(EvictHook(True, evict_step_interval=program.evict_every))
        # Grappler would take most of the time, so only some programs have it.
        config = tf.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = program.seed % 4 != 0
        if placement.transport is not None:
            is_whole = placement.settings["swap"] == "staged" and program.seed % 3 != 0
            config = placement.transport.config(config, is_whole)
        self.session = tf.train.SingularMonitoredSession(
            hooks,
            tf.train.Scaffold(saver=self.saver),
            config=config,
            checkpoint_filename_with_path=checkpoint,
        )

    def _loss(self, spec, lookup, batch, is_train):
        ids, weights = batch["ids"][:, lookup.feature], batch["weights"]
        if lookup.through == "text":
            ids = tf.strings.to_number(tf.as_string(ids), tf.int64)
        elif lookup.through == "variable":
            ids += self._zero
        if lookup.is_sparse:
            at, shape = tf.where_v2(tf.not_equal(ids, -1)), tf.shape(ids, out_type=tf.int64)
            ids, weights = (tf.SparseTensor(at, tf.gather_nd(t, at), shape) for t in (ids, weights))
        rule = {
            "access_threshold": spec.admit,
            "eviction_threshold": spec.expire,
            "faae_coefficient": spec.coefficient,
        }
        rows = sparse_lookup(
            self.tables[spec.name],
            ids,
            is_train=is_train,
            is_grad=lookup.is_grad,
            combiner=lookup.combiner,
            weights=weights if lookup.is_weighted else None,
            serving_default_value=lookup.default,
            access_and_evict_config=rule if is_train else None,
        )
        label = tf.reshape(batch["label"], [-1, 1] if lookup.combiner else [-1, 1, 1])
        return lookup.scale * tf.nn.l2_loss(rows - label)


def _batches(program, first):
    """This rank's examples of each batch, from number `first` on, and then round again."""
    own = slice(get_rank_id(), None, get_rank_size())
    batches = [{name: values[own] for name, values in each.items()} for each in program.batches]
    ends = np.cumsum([0] + [len(batch["label"]) for batch in batches])
    columns = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}

    def batch(count):
        number = count % len(batches)
        examples = tf.range(tf.gather(ends, number), tf.gather(ends, number + 1))
        return dict(
            {name: tf.gather(all_, examples) for name, all_ in columns.items()}, number=number
        )

    options = tf.data.Options()
    # Its thread can take a minute to stop.
    if hasattr(options, "autotune"):
        options.autotune.enabled = False
    dataset = tf.data.Dataset.range(first, 10**6).with_options(options)
    return dataset.map(tf.autograph.experimental.do_not_convert(batch))


def _optimizer(name, micro_batches):
    wrapped = name == "wrapped"
    inner = for_tables(tf.train.AdagradOptimizer(0.1, 0.5)) if wrapped else OPTIMIZERS[name][0]()
    return inner if micro_batches == 1 else AccumulatingOptimizer(inner, micro_batches)
