"""The model that `mx-rec doctor` trains, and its reference in NumPy."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from typing import Iterator, NamedTuple

import numpy as np

from mx_rec import mode
from mx_rec.backends import ascend, npu
from mx_rec.cli.card_probe import whole_graph_config
from mx_rec.compat import devices, tf
from mx_rec.config import settings
from mx_rec.distributed.cards import get_device_id
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.optimizers import adagrad
from mx_rec.v1.creation import create_table
from mx_rec.v1.lookups.lookup import sparse_lookup

TOLERANCE = 1e-4

_KEYS, _DIM, _STEPS, _BATCH = 400, 8, 40, 32
_STEPS_IN_A_RUN = 4
# The host may keep these of a step that the card has whole.
_PLUMBING = {"GeOp", "NoOp", "Const", "Identity", "IteratorV2", "IteratorGetNext"}
_FIRST_VALUE, _RATE, _FIRST_SUM = 0.25, 0.1, 0.5


class Finding(NamedTuple):
    topic: str
    is_ok: bool
    details: str


class Checkup:
    """Pulls each key's row to a target of its own, through a cache that is too small to hold them."""

    def __init__(self, is_staged: bool = False) -> None:
        swap = "auto" if is_staged else "in_step"
        settings.replace(dataclasses.replace(settings.current(), swap=swap))
        random = np.random.RandomState(0)
        self._batches = random.randint(0, _KEYS, (_STEPS, _BATCH)).astype(np.int64)
        self._targets = random.uniform(-1, 1, (_KEYS, _DIM)).astype(np.float32)
        ranks = get_rank_size()
        # Every rank trains on the same batches, so their mean gradient is that of one.
        self._table = create_table(
            tf.int64,
            _DIM,
            "doctor",
            tf.constant_initializer(_FIRST_VALUE),
            device_vocabulary_size=_BATCH * ranks,
            host_vocabulary_size=_KEYS * ranks,
            all2all_gradients_op="sum_gradients_and_div_by_ranksize",
        )
        self.backend = self._table.backend
        dataset = tf.data.Dataset.from_tensor_slices((self._batches, self._targets[self._batches]))
        # A card that makes several steps in a run takes no one-shot iterator.
        iterator_of = (
            tf.data.make_initializable_iterator if is_staged else tf.data.make_one_shot_iterator
        )
        ids, targets = iterator_of(dataset).get_next()
        self._rows = sparse_lookup(self._table, ids, send_count=_BATCH)
        optimizer = adagrad.create_hash_optimizer(_RATE, _FIRST_SUM)
        self._step = optimizer.minimize(tf.nn.l2_loss(self._rows - targets))
        keys = np.arange(_KEYS)
        if is_staged:  # So that a card reads these over channels too.
            keys = iterator_of(tf.data.Dataset.from_tensors(keys)).get_next()
        self._all_rows = sparse_lookup(self._table, keys, send_count=_KEYS, is_train=False)

    def backend_in_words(self) -> str:
        backend = self.backend
        if backend.cache_on_host:
            return backend.name
        where = f"on {backend.device}"
        if backend.name == "ascend":
            plugin = "emulated" if mode.is_emulated() else f"through {npu.installed()}"
            where = f"card {get_device_id()}, {plugin}"
        return f"{backend.name}, {where}, {'static' if backend.static_shapes else 'dynamic'} shapes"

    def findings(self) -> Iterator[Finding]:
        looked_up, final = self._reference()
        hook, saver = GraphModifierHook(), tf.train.Saver()
        with tf.train.SingularMonitoredSession([hook], config=self._config()) as session:
            step, metadata = [self._rows, self._step], tf.RunMetadata()
            options = tf.RunOptions(output_partition_graphs=True)
            rows = [session.run(step, options=options, run_metadata=metadata)[0]]
            if self.backend.name == "ascend":
                yield _offloading(metadata)
            rows += [session.run(step)[0] for _ in range(_STEPS - 1)]
            yield _comparison("training", np.stack(rows), looked_up)
            yield _comparison("reading", session.run(self._all_rows), final)
            if get_rank_size() > 1:
                return  # The ranks may have no directory in common.
            with tempfile.TemporaryDirectory() as directory:
                path = saver.save(session.raw_session(), os.path.join(directory, "model"))
                session.run(self._table.variable.initializer)
                saver.restore(session.raw_session(), path)
                yield _comparison("checkpoint", session.run(self._all_rows), final)

    def staged_training(self) -> Finding:
        """On a card, with several steps in a run."""
        hook, step, count, loop = GraphModifierHook(), self._step, 1, None
        config = self._config()
        if self.backend.name == "ascend":
            count, config = _STEPS_IN_A_RUN, whole_graph_config(_STEPS_IN_A_RUN)
            loop = npu.load("estimator.npu.util").IterationPerLoop()
            step = loop.create_iteration_per_loop_var(step)
        with tf.train.SingularMonitoredSession([hook], config=config) as session:
            if loop is not None:
                loop.load_iteration_per_loop_var(session.raw_session(), count)
            for _ in range(_STEPS // count):
                session.run(step)
            rows = session.run(self._all_rows)
        found = _comparison("staged", rows, self._reference()[1])
        if self.backend.stager is not None and self.backend.stager.in_step:
            (reason,) = self.backend.stager.in_step.values()
            return found._replace(details=f"{found.details}, though not staged: the table {reason}")
        steps = f", with {count} steps a run" if count > 1 else ""
        return found._replace(details=found.details + steps)

    def staged_ops(self, is_mixed: bool = False) -> Finding:
        """Whether the card takes the whole of a staged step."""
        hook, metadata = GraphModifierHook(), tf.RunMetadata()
        config = ascend.session_config() if is_mixed else whole_graph_config()
        with tf.train.SingularMonitoredSession([hook], config=config) as session:
            options = tf.RunOptions(output_partition_graphs=True)
            session.run(self._step, options=options, run_metadata=metadata)
        nodes, own = _on_host(metadata), {op.name for op in self._step.graph.get_operations()}
        left = sorted({node.op for node in nodes if node.name in own} - _PLUMBING)
        launches = [node.op for node in nodes].count("GeOp")
        if left or launches != 1:
            ops = f", and leaves {', '.join(left)} on the host" if left else ""
            return Finding("ops", False, f"a staged step has {launches} launch(es){ops}")
        return Finding("ops", True, "the card has every op of a staged step, which is one launch")

    def _config(self) -> tf.ConfigProto:
        if self.backend.name == "ascend":
            return ascend.session_config()
        device = tf.DeviceSpec.from_string(self._table.variable.device)
        if device.device_type == "GPU" and device.device_index >= devices.visible_gpus():
            raise RuntimeError(
                f"There is no GPU:{device.device_index} among the {devices.visible_gpus()} that "
                "TensorFlow sees. Check CUDA_VISIBLE_DEVICES and the CUDA libraries."
            )
        cpus = 1 + device.device_index if device.device_type == "CPU" else 1
        config = tf.ConfigProto(device_count={"CPU": cpus})
        config.gpu_options.allow_growth = True
        return config

    def _reference(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that each step looks up, and every key's at the end."""
        rows = np.full((_KEYS, _DIM), _FIRST_VALUE)
        sums = np.full((_KEYS, _DIM), _FIRST_SUM)
        looked_up = []
        for keys in self._batches:
            looked_up.append(rows[keys])
            gradient = np.bincount(keys, minlength=_KEYS)[:, None] * (rows - self._targets)
            sums += gradient**2
            rows -= _RATE * gradient / np.sqrt(sums)
        return np.stack(looked_up), rows * np.isin(np.arange(_KEYS), self._batches)[:, None]


def _comparison(topic: str, values: np.ndarray, expected: np.ndarray) -> Finding:
    error = float(np.max(np.abs(values - expected)))
    return Finding(topic, error <= TOLERANCE, f"off by at most {error:.1e}")


def _on_host(step: tf.RunMetadata) -> list[tf.NodeDef]:
    """The plug-in puts a GeOp in the place of each cluster of ops that it gives to the card."""
    nodes = [node for graph in step.partition_graphs for node in graph.node]
    # The emulated card still lists a cluster's ops.
    return [node for node in nodes if "_npu_cluster" not in node.attr]


def _offloading(step: tf.RunMetadata) -> Finding:
    types = [node.op for node in _on_host(step)]
    launches = types.count("GeOp")
    if launches == 0:
        return Finding(
            "card",
            False,
            "no op ran on the card. The plug-in's graph passes are not loaded, or took nothing. "
            "Source CANN's set_env.sh, and check that the plug-in is built for this TensorFlow.",
        )
    if "ScatterUpdate" in types:
        return Finding("card", False, "the table's cache was updated on the host, not on the card.")
    return Finding("card", True, f"a step updates the cache on the card, in {launches} launches")
