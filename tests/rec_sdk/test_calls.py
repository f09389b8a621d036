"""Names, arguments, orders of calls and key types of Rec SDK's programs, outside its mode too."""

import logging
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mx_rec
from mx_rec import mode
from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.constants import constants
from mx_rec.core import sparse_lookup
from mx_rec.core.asc import FeatureSpec, get_asc_insert_func, start_asc_pipeline
from mx_rec.graph import modify_graph_and_start_emb_cache
from mx_rec.optimizers import for_tables, ftrl
from mx_rec.util import ConfigInitializer, import_host_pipeline_ops, init, initialize
from tests.support.models import (
    Model,
    initialized_session,
    loss_of,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import OPTIMIZERS, ReferenceTable

BATCHES = zipf_batches(12)


@pytest.fixture(autouse=True)
def nothing_reported_yet(monkeypatch):
    monkeypatch.setattr(arguments, "_reported", set())


@pytest.mark.releases
@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("constants.ASCEND_TIMESTAMP", "constants.constants"),
        ("core.create_table", "core.embedding"),
        ("core.EvictHook", "core.feature_process"),
        ("graph.do_merge_lookup", "graph.merge_lookup"),
        ("optimizers.create_hash_optimizer", "optimizers.lazy_adam"),
        ("optimizers.create_hash_optimizer_by_address", "optimizers.lazy_adam_by_addr"),
        ("optimizers.create_hash_optimizer_by_addr", "optimizers.gradient_descent_by_addr"),
        ("saver.export", "saver.sparse"),
        ("util.hccl_ops", "util.tf_version_adapter"),
        ("util.get_dense_and_sparse_variable", "util.variable"),
        ("util.terminate_config_initializer", "util.initialize"),
        ("util.initialize.get_rank_size", "util.communication.hccl_ops"),
    ],
)
def test_short_import_paths(short, long):
    def found(path):
        value = mx_rec
        for name in path.split("."):
            value = getattr(value, name)
        return value

    assert found(short) is found(f"{long}.{short.split('.')[-1]}")


def test_a_bare_import_reaches_the_ranks_without_tensorflow(pytestconfig):
    program = (
        "import sys, mx_rec.util, rec_sdk_common\n"
        "assert rec_sdk_common.communication.hccl.hccl_info.get_rank_size() == 1\n"
        "assert mx_rec.util.communication.hccl_ops.get_rank_id() == 0\n"
        "assert not hasattr(rec_sdk_common, 'missing') and 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=str(pytestconfig.rootpath))


@pytest.mark.releases
def test_the_ops_come_by_any_librarys_name():
    for name in dir(constants):
        if name.endswith("_SO"):
            assert import_host_pipeline_ops(getattr(constants, name)).return_timestamp
    with pytest.raises(ValueError, match="librec_eos_ops"):
        import_host_pipeline_ops("libother.so")


def test_the_getters_of_older_releases():
    init(use_dynamic_expansion=True)
    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices(BATCHES))
    ids = iterator.get_next()
    rows = sparse_lookup(make_table(), ids, is_grad=False)
    assert initialize.get_use_dynamic_expansion() and initialize.get_initializer(True) is None
    modify_graph_and_start_emb_cache()
    with initialized_session() as session:
        session.run([initialize.get_initializer(True), initialize.clear_channel(True)])
        assert_array_equal(session.run([ids, rows])[0], BATCHES[0])


def test_switches_of_init_are_kept_or_reported(caplog, monkeypatch):
    monkeypatch.setenv("HD_CHANNEL_SIZE", "40")
    with caplog.at_level(logging.INFO, "mx_rec"):
        init(if_load=True, use_lccl=True, bind_cpu=True)
        init()
    assert ConfigInitializer.get_instance().if_load is True
    assert [caplog.text.count(name) for name in ("use_lccl", "bind_cpu", "HD_CHANNEL")] == [1, 1, 1]
    with pytest.raises(TypeError, match="if_load"):
        init(if_load="model")


@pytest.mark.parametrize(
    "call",
    [
        lambda **more: init(**more),
        lambda **more: sparse_lookup(make_table(str(len(tf.global_variables()))), [1], **more),
        lambda **more: get_asc_insert_func(FeatureSpec("a"), **more),
        lambda **more: ftrl.create_hash_optimizer(0.1, **more),
    ],
)
def test_an_unknown_keyword_is_an_error_but_in_rec_sdk_mode(call, caplog, monkeypatch):
    with pytest.raises(TypeError, match="unexpected keyword argument 'use_hbm'"):
        call(use_hbm=True)
    monkeypatch.setenv(mode.REC_SDK_VARIABLE, "1")
    call(use_hbm=True)
    call(use_hbm=True)
    assert caplog.text.count("'use_hbm'") == 1


def test_a_table_tells_how_it_was_made(tmp_path):
    plain = make_table("plain", key_dtype=tf.int32, is_save=False)
    tiered = make_table("tiered", 3, "ssd", is_dp=True, ssd_data_path=[])
    names = "emb_size embedding_size key_dtype is_save is_dp is_hbm slice_device_vocabulary_size"
    found = [[getattr(table, name) for name in names.split()] for table in (plain, tiered)]
    assert found == [
        [4, tf.TensorShape([4]), tf.int32, False, False, True, 1000],
        [3, tf.TensorShape([3]), tf.int64, True, True, False, 32],
    ]
    assert tiered.config.ssd_directories == (str(tmp_path),)


@pytest.mark.releases
@pytest.mark.parametrize("wrapped", [False, True])
def test_the_pipeline_may_start_before_the_optimizers(wrapped):
    init(max_steps=10)
    specs = [FeatureSpec("k", "first", "a"), FeatureSpec("k", "second", "b")]
    dataset = tf.data.Dataset.from_tensor_slices({"a": BATCHES, "b": BATCHES + 1})
    batch = tf.data.make_one_shot_iterator(dataset.map(get_asc_insert_func(specs))).get_next()
    tables = [make_table(spec.table_name, tier="ddr") for spec in specs]
    losses = [loss_of(sparse_lookup(t, spec, batch=batch)) for t, spec in zip(tables, specs)]
    references = [ReferenceTable(table) for table in tables]
    with tf.Session() as session:
        start_asc_pipeline()
        steps = []
        for table, loss in zip(tables, losses):
            stock = for_tables(tf.train.AdagradOptimizer(0.1, 0.5))
            optimizer = stock if wrapped else OPTIMIZERS["adagrad"][0]()
            steps.append(optimizer.minimize(loss, var_list=[table.variable]))
        session.run(tf.global_variables_initializer())
        for keys in BATCHES[:10]:
            wanted = [each.train([keys + i]) for i, each in enumerate(references)]
            assert_allclose(session.run([losses, steps])[0], wanted, rtol=1e-5)
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(steps)


def test_an_optimizer_that_never_comes_is_an_error_that_names_its_table():
    first, second = make_table("first"), make_table("second")
    loss = loss_of(sparse_lookup(first, [1])) + loss_of(sparse_lookup(second, [1]))
    start_asc_pipeline()
    step = OPTIMIZERS["adagrad"][0]().minimize(loss, var_list=[first.variable])
    with initialized_session() as session, pytest.raises(
        tf.errors.FailedPreconditionError, match="'second' is looked up for training, and nothing"
    ):
        session.run(step)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64, tf.int16, tf.uint8])
def test_other_numbers_are_the_keys_that_they_equal(dtype):
    model, ids = Model(), tf.placeholder(dtype, [None])
    rows = sparse_lookup(model.table, ids, is_train=False)
    with started_session() as session:
        model.train(session, [[3, 200]])
        assert_array_equal(session.run(rows, {ids: [200, 3, 7]}), model.read(session, [200, 3, 7]))


def test_parsed_floats_move_into_the_dataset_and_none_becomes_another_key():
    texts = [["5", "-1", "16777215"], ["2.5"] * 3, ["16777217"] * 3, ["nan"] * 3]
    batch = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices(texts)).get_next()
    table, parsed = make_table(), tf.strings.to_number(batch)
    rows = sparse_lookup(table, parsed, is_grad=False)
    read = sparse_lookup(table, [5, -1, 16777215], is_train=False)
    assert parsed.op.name in modify_graph_and_start_emb_cache().pipelines[0].moved
    with initialized_session() as session:
        assert_array_equal(session.run(rows), session.run(read))
        for _ in texts[1:]:
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"items.*whole number"):
                session.run(rows)
    assert table.size() == 2


def test_floats_in_a_feature_spec():
    spec = FeatureSpec("k", "items")
    dataset = tf.data.Dataset.from_tensors({"k": np.float32([4, 4, 9])})
    batch = tf.data.make_one_shot_iterator(dataset.map(get_asc_insert_func(spec))).get_next()
    table = make_table()
    rows = sparse_lookup(table, spec, batch=batch, is_grad=False, multi_lookup=False)
    with started_session() as session:
        assert_allclose(session.run(rows), ReferenceTable(table).lookup([4, 4, 9]))
