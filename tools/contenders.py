"""The embeddings that the benchmarks compare, each behind one small interface."""

from __future__ import annotations

import importlib
import logging
import time
from typing import Any, Callable, Mapping

import numpy as np

from mx_rec import mode
from mx_rec.backends import ascend
from mx_rec.compat import devices, tf
from mx_rec.config import arguments
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.log import logger
from mx_rec.util.initialize import init

LEARNING_RATE = 0.01
ACCUMULATOR = 0.1
EPSILON = 1e-8
DENSE_ROWS = 2**21


def quieten() -> None:
    tf.logging.set_verbosity(tf.logging.ERROR)
    logger.setLevel(logging.WARNING)


def our_optimizer(name: str) -> Any:
    """`name` is "adagrad", "rowwise_adagrad" or "adam"."""
    module = importlib.import_module(f"mx_rec.optimizers.{'lazy_adam' if name == 'adam' else name}")
    return module.create_hash_optimizer(LEARNING_RATE, *[ACCUMULATOR] * (name != "adam"))


def _initializer() -> Any:
    return tf.random_normal_initializer(stddev=0.01, seed=1)


class Device:
    """An accelerator, or a second CPU device that plays one. ValueError says that it is not there."""

    def __init__(self, name: str) -> None:
        if name.lower() == "ascend":
            if not ascend.is_available():
                raise ValueError(
                    "There is no Ascend card here: this Python has neither npu_bridge nor npu_device. "
                    "Run tools/bench.py with the Python that has Huawei's plug-in."
                )
            self.name = "the emulated card" if mode.is_emulated() else "Ascend"
            self.placement, self.settings = "", {"backend": "ascend"}
            self.config = ascend.session_config()
            return
        self.placement = arguments.device("--device", name)
        self.settings = {"backend": "gpu", "device": self.placement}
        spec, gpus = tf.DeviceSpec.from_string(self.placement), devices.visible_gpus()
        self.name = f"{spec.device_type}:{spec.device_index}"
        known = [*(f"GPU:{i}" for i in range(gpus)), "CPU:1"]
        if self.name not in known:
            raise ValueError(
                f"There is no accelerator {self.name}: TensorFlow sees {gpus or 'no'} GPU(s). Name "
                f"{', '.join(known)} or ascend. For a GPU, check CUDA_VISIBLE_DEVICES and that the "
                "CUDA libraries are installed."
            )
        # The sessions of one run share the GPU, and a few of its integer ops exist only for the host.
        self.config = tf.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True)
        self.config.gpu_options.allow_growth = True


class Embedding:
    """Made in the graph that it serves."""

    def lookup(self, keys: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def pooled(self, keys: tf.SparseTensor) -> tf.Tensor:
        raise NotImplementedError

    def bags(self, keys: tf.Tensor, way: str) -> tf.Tensor:
        """The sum of each example's rows. A peer has several `WAYS` to get it."""
        if way == "lookup, then sum":
            return tf.reduce_sum(self.lookup(keys), 1)
        assert way == "embedding_lookup_sparse"
        indices = np.argwhere(np.ones(keys.shape))
        return self.pooled(tf.SparseTensor(indices, tf.reshape(keys, [-1]), keys.shape.as_list()))

    def update(self, loss: tf.Tensor, optimizer: str) -> tf.Operation:
        raise NotImplementedError

    def owns(self, variable: tf.Variable) -> bool:
        return variable.op.name.startswith("peer_") or not variable.shape.is_fully_defined()

    def finish(self) -> None:
        """Called when the model is complete."""


class Ours(Embedding):
    """With several tables, each lookup takes the next. `settings` go to `init`."""

    def __init__(
        self,
        dim: int,
        cached: int,
        host: int = 0,
        tables: int = 1,
        preallocate: bool = False,
        dtype: str = "float32",
        settings: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        init(preallocate=preallocate, **settings or {"backend": "cpu"})
        self.dtype = dtype
        options.update(enable_merge=tables > 1, value_dtype=tf.as_dtype(dtype))
        self.tables = [
            create_table(tf.int64, dim, f"t{i}", _initializer(), cached, host, **options)
            for i in range(tables)
        ]
        self._lookups = 0

    def lookup(self, keys: tf.Tensor) -> tf.Tensor:
        self._lookups += 1
        return sparse_lookup(self.tables[(self._lookups - 1) % len(self.tables)], keys)

    def pooled(self, keys: tf.SparseTensor) -> tf.Tensor:
        return sparse_lookup(self.tables[0], keys, combiner="sum")

    def bags(self, keys: tf.Tensor, way: str) -> tf.Tensor:
        return sparse_lookup(self.tables[0], keys, combiner="sum")

    def update(self, loss: tf.Tensor, optimizer: str) -> tf.Operation:
        return our_optimizer(optimizer).minimize(loss)

    def finish(self) -> None:
        modify_graph_and_start_emb_cache()


class Dense(Embedding):
    """A plain variable, indexed by the key's low bits. Keys collide."""

    WAYS = ("segment sum", "unique, then segment sum", "lookup, then sum")

    def __init__(self, dim: int) -> None:
        self._has_unique_gradient = False
        self._variable = tf.get_variable(
            "peer_dense", [DENSE_ROWS, dim], initializer=_initializer(), use_resource=False
        )

    def lookup(self, keys: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._variable, low_bits(keys))

    def pooled(self, keys: tf.SparseTensor) -> tf.Tensor:
        rows = tf.SparseTensor(keys.indices, low_bits(keys.values), keys.dense_shape)
        return tf.nn.embedding_lookup_sparse(self._variable, rows, None, combiner="sum")

    def bags(self, keys: tf.Tensor, way: str) -> tf.Tensor:
        """The second way is `embedding_lookup_sparse`'s. Neither needs its gradient summed again."""
        if "segment sum" not in way:
            return super().bags(keys, way)
        self._has_unique_gradient = True
        rows, bags = tf.reshape(low_bits(keys), [-1]), np.indices(keys.shape, np.int32)[0].ravel()
        if way == "segment sum":
            return tf.sparse.segment_sum(self._variable, rows, bags, sparse_gradient=True)
        rows, inverse = tf.unique(rows)
        return tf.sparse.segment_sum(tf.gather(self._variable, rows), inverse, bags)

    def update(self, loss: tf.Tensor, optimizer: str) -> tf.Operation:
        """Adagrad is the ops of TensorFlow's own, which cannot make this slot once TFRA is imported."""
        (gradient,) = tf.gradients(loss, self._variable)
        rows, g = gradient.indices, gradient.values
        if not self._has_unique_gradient:
            rows, inverse = tf.unique(rows)
            g = tf.unsorted_segment_sum(g, inverse, tf.size(rows))
        if optimizer == "adam":
            return self._lazy_adam(rows, g)
        if optimizer == "rowwise_adagrad":
            return self._rowwise_adagrad(rows, g)
        return tf.raw_ops.SparseApplyAdagrad(
            var=self._variable,
            accum=self._slot(ACCUMULATOR),
            lr=LEARNING_RATE,
            grad=g,
            indices=rows,
        ).op

    def _slot(self, value: float) -> tf.Variable:
        return tf.Variable(tf.fill(self._variable.shape, value), False, use_resource=False)

    def _rowwise_adagrad(self, rows: tf.Tensor, g: tf.Tensor) -> tf.Operation:
        every = tf.Variable(tf.fill([DENSE_ROWS], ACCUMULATOR), False, use_resource=False)
        sums = tf.gather(every, rows) + tf.einsum("ij,ij->i", g, g) / int(self._variable.shape[1])
        rates = LEARNING_RATE / (tf.sqrt(sums) + EPSILON)
        return tf.group(
            tf.scatter_update(every, rows, sums, use_locking=False),
            tf.scatter_sub(self._variable, rows, g * rates[:, None]),
        )

    def _lazy_adam(self, rows: tf.Tensor, g: tf.Tensor) -> tf.Operation:
        """TensorFlow's own Adam would decay all two million rows in each step."""
        m_all, v_all = self._slot(0.0), self._slot(0.0)
        t = tf.Variable(0.0, False).assign_add(1)
        m = 0.9 * tf.gather(m_all, rows) + 0.1 * g
        v = 0.999 * tf.gather(v_all, rows) + 0.001 * tf.square(g)
        rate = LEARNING_RATE * tf.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        return tf.group(
            tf.scatter_update(m_all, rows, m, use_locking=False),
            tf.scatter_update(v_all, rows, v, use_locking=False),
            tf.scatter_sub(self._variable, rows, rate * m / (tf.sqrt(v) + 1e-8)),
        )


def low_bits(keys: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.bitwise_and(keys, DENSE_ROWS - 1)


class Tfra(Embedding):
    """TensorFlow Recommenders Addons: a presized table, and one lookup for each distinct key."""

    WAYS = ("embedding_lookup_sparse", "lookup, then sum")

    def __init__(self, dim: int, keys: int) -> None:
        from tensorflow_recommenders_addons import dynamic_embedding

        self._library, self._dim = dynamic_embedding, dim
        self._table = dynamic_embedding.Variable(
            dim=dim,
            initializer=_initializer(),
            init_size=keys,
            devices=["/CPU:0"],
            name="peer_tfra",
        )
        self._trainables: list[tf.Variable] = []

    def lookup(self, keys: tf.Tensor) -> tf.Tensor:
        rows, trainable = self._library.embedding_lookup_unique(
            self._table, keys, return_trainable=True
        )
        self._trainables.append(trainable)
        rows.set_shape(keys.shape.concatenate([self._dim]))
        return rows

    def pooled(self, keys: tf.SparseTensor) -> tf.Tensor:
        rows, trainable = self._library.embedding_lookup_sparse(
            self._table, keys, None, combiner="sum", return_trainable=True
        )
        self._trainables.append(trainable)
        return rows

    def update(self, loss: tf.Tensor, optimizer: str) -> tf.Operation:
        if optimizer == "adagrad":
            stock = tf.train.AdagradOptimizer(LEARNING_RATE, ACCUMULATOR)
        else:
            stock = tf.train.AdamOptimizer(LEARNING_RATE)
        return self._library.DynamicEmbeddingOptimizer(stock).minimize(
            loss, var_list=self._trainables
        )


Model = Callable[[Embedding, tf.Tensor], tf.Tensor]


def without_autotune(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Nothing here is autotuned, and the tuner's thread can take a minute to stop."""
    options = tf.data.Options()
    if hasattr(options, "autotune"):
        options.autotune.enabled = False
    else:  # The releases that Ascend's plug-in is for.
        options.experimental_optimization.autotune = False
    return dataset.with_options(options)


class Trainer:
    """One contender in a graph and session of its own. `model` makes a loss from a batch of keys."""

    def __init__(
        self,
        make: Callable[[], Embedding],
        model: Model,
        optimizer: str,
        shape: Any,
        device: Device | None = None,
    ) -> None:
        self.graph, placement = tf.Graph(), device.placement if device else ""
        with self.graph.as_default():
            self._source = tf.placeholder(tf.int64, [None, *shape])
            dataset = tf.data.Dataset.from_tensor_slices(self._source)
            with tf.device(placement):
                self.embedding = make()
            # The rewrite adds a prefetch of its own.
            if not isinstance(self.embedding, Ours):
                dataset = dataset.prefetch(10)
            self._iterator = tf.data.make_initializable_iterator(without_autotune(dataset))
            keys = self._iterator.get_next()
            with tf.device(placement):
                loss = model(self.embedding, keys)
                step = [self.embedding.update(loss, optimizer)]
            step += tf.get_collection(tf.GraphKeys.UPDATE_OPS)
            self.embedding.finish()
            self.session = tf.Session(config=device.config if device else None)
            self.session.run(tf.global_variables_initializer())
        self._step = self.session.make_callable([loss, step])

    def warm_up(self, keys: np.ndarray) -> None:
        """Lets TensorFlow optimize the step's graph, on a batch of one repeated key."""
        self.run(np.zeros_like(keys[:1]))

    def run(self, keys: np.ndarray) -> np.ndarray:
        """Seconds for each step. The pipeline starts empty, so all of its work is counted."""
        self.session.run(self._iterator.initializer, {self._source: keys})
        times = [time.perf_counter()]
        for _ in keys:
            self._step()
            times.append(time.perf_counter())
        return np.diff(times)

    def read(self, keys: np.ndarray) -> np.ndarray:
        """Our first table's rows."""
        assert isinstance(self.embedding, Ours)
        with self.graph.as_default():
            return self.session.run(sparse_lookup(self.embedding.tables[0], keys, is_train=False))

    def close(self) -> None:
        self.session.close()
