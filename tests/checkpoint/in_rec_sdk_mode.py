"""Scenarios for `mx-rec run`, which patches TensorFlow. Each has a directory of its own."""

import glob
import os
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.distributed import barrier, run_config
from mx_rec.distributed.ranks import get_rank_id
from mx_rec.graph import GraphModifierHook
from mx_rec.saver import schedule
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.util.initialize import init
from tests.checkpoint import rec_sdk_files
from tests.checkpoint.helpers import Job, contents
from tests.serving import support
from tests.support.models import Model, make_table, started_session, zipf_batches
from tests.support.reference import OPTIMIZERS


def increments(prefix):
    return open_checkpoint(prefix).table("items").increments


def model_fn(features, mode, params):
    is_train = mode == tf.estimator.ModeKeys.TRAIN
    tables = [make_table(name, tier="ddr") for name in params.get("tables", ["items"])]
    rows = [sparse_lookup(table, features["ids"], is_train=is_train) for table in tables]
    loss, train = (
        tf.get_variable("weight", [], initializer=tf.ones_initializer()) * tf.nn.l2_loss(rows),
        None,
    )
    if is_train:
        train = OPTIMIZERS["adam"][0]().minimize(loss)
        # As Rec SDK's programs count: nothing makes it wait for a batch.
        train = tf.group(train, tf.train.get_global_step().assign_add(1))
    return tf.estimator.EstimatorSpec(mode, {"rows": rows[0]}, loss, train)


def fit(estimator, batches, *hooks):
    def inputs():
        return tf.data.Dataset.from_tensor_slices({"ids": np.int64(batches)})

    return estimator.train(inputs, [GraphModifierHook(), *hooks])


def deltas_on_request():
    init(is_incremental_checkpoint=True)
    job = Job(saver={"max_to_keep": 2, "fid_version": 0}).train(zipf_batches())
    kinds = []
    for step, save_delta in enumerate([False, True, True, False, True]):
        job.train([[step]])
        prefix = job.saver.save(
            job.session, "model", step, is_incremental_checkpoint=True, save_delta=save_delta
        )
        barrier()
        kinds.append(increments(prefix))
    # Where every rank saves, each of their saves may be one.
    assert np.sign(kinds).tolist() == [0, 1, 1, 0, 1]
    assert sorted(glob.glob("sparse-*")) == ["sparse-model-3", "sparse-model-4"]
    assert_array_equal(Job().restore(prefix).rows(), job.rows())


def timers():
    class Clock(tf.train.SessionRunHook):
        """A step takes ten seconds."""

        now = 0

        def before_run(self, run_context):
            self.now += 10

        def time(self):
            return self.now

    init(
        is_incremental_checkpoint=True, save_checkpoint_due_time=70, save_delta_checkpoints_secs=20
    )
    config = tf.estimator.RunConfig("run", save_checkpoints_steps=1, keep_checkpoint_max=0)
    with mock.patch.object(schedule, "time", Clock()) as clock:
        fit(tf.estimator.Estimator(model_fn, config=config), [[n] for n in range(10)], clock)
    steps = sorted(int(path.rpartition("-")[2]) for path in glob.glob("run/sparse-*"))
    assert steps == [0, 2, 4, 6, 7, 9, 10]
    assert [increments(f"run/model.ckpt-{step}") for step in (0, 2, 7, 9, 10)] == [0, 1, 0, 1, 0]


def warm_start_from_lists():
    theirs = rec_sdk_files.write_series("theirs")[30]
    keys, (a, b) = support.KEYS, (support.rows_for(support.KEYS, seed=n) for n in range(2))
    support.make_checkpoint("first/m", {"weight": np.float32(1)}, items=(keys, a), users=(keys, a))
    support.make_checkpoint("second/m", {"bias": np.float32(2)}, people=(keys, b))
    settings = tf.estimator.WarmStartSettings(
        ["first", "theirs", "second"],
        [".*", "items|tags", ["users", "weight"]],
        var_name_to_prev_var_name=[{}, {}, {"users": "people", "weight": "bias"}],
    )
    params = {"tables": ["items", "users", "tags"]}
    estimator = tf.estimator.Estimator(model_fn, "run", None, params, settings)
    for _ in range(2):
        fit(estimator, [[-1]])
        assert contents("run")[0] == {key: record.tobytes() for key, record in theirs.items()}
        assert support.contents("run", "users") == support.by_key(keys, b)
        assert support.contents("run", "tags") == {}
        assert estimator.get_variable_value("weight") == 2
    assert open_checkpoint("run").table("items").counters == {"LazyAdam_steps": 32}


def direct_warm_start_from_lists():
    keys, (a, b) = support.KEYS, (support.rows_for(support.KEYS, seed=n) for n in range(2))
    support.make_checkpoint("first/m", items=(keys, a))
    support.make_checkpoint("second/m", items=(keys, b))
    model = Model()
    with pytest.raises(ValueError, match="as many entries"):
        tf.train.warm_start(["first", "second"], ["items"])
    tf.train.warm_start(["first", "second"], ["items", ["items"]])
    with started_session() as session:
        assert_array_equal(model.read(session, keys), b)


def resume_and_export():
    if get_rank_id() == 0:
        rec_sdk_files.write_series(ranks=3)
    barrier()
    estimator = tf.estimator.Estimator(model_fn, config=run_config(model_dir="run"))
    fit(estimator, [[-1]])
    receiver = tf.estimator.export.build_raw_serving_input_receiver_fn(
        {"ids": tf.placeholder(tf.int64, [None])}
    )
    for _ in range(2):
        barrier()
        shutil.rmtree("served", ignore_errors=True)
        assert estimator.export_saved_model("served", receiver) == b"served"
        assert sorted(os.listdir("served/variables"))[-1] == "variables.sparse"
    with pytest.raises((FileExistsError, RuntimeError), match="is not empty"):
        estimator.export_saved_model("served", receiver)
    records = rec_sdk_files.write_series(f"again{get_rank_id()}/run", f"again{get_rank_id()}")[30]
    assert contents("run")[0] == {key: record.tobytes() for key, record in records.items()}
    served = support.serve("served", {"ids": np.int64(list(records))})["rows"]
    assert_array_equal(served, [record[0] for record in records.values()])


if __name__ == "__main__":
    root = os.getcwd()
    for name in sys.argv[1:]:
        os.makedirs(f"{root}/{name}", exist_ok=True)
        os.chdir(f"{root}/{name}")
        init()
        with tf.Graph().as_default():
            globals()[name]()
        barrier()
        print(f"{name} passed")
