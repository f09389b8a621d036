"""Programs that prepare their keys by hand, and the other calls that Rec SDK programs make."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mx_rec
from mx_rec.compat import tf
from mx_rec.constants.constants import All2allGradientsOp
from mx_rec.core.asc.helper import FeatureSpec, get_asc_insert_func
from mx_rec.core.embedding import sparse_lookup
from mx_rec.util.initialize import ConfigInitializer, init, terminate_config_initializer
from rec_sdk_common.communication.hccl import hccl_info
from rec_sdk_common.log.log import LoggingProxy
from tests.support.models import Model, loss_of, make_table, started_session, zipf_batches
from tests.support.reference import OPTIMIZERS, ReferenceTable

BATCHES = zipf_batches(10, (2, 8))
SPECS = [FeatureSpec("a", "items"), FeatureSpec("second", "items", index_key="b")]


def next_batch(insert, after=None):
    features = {"a": BATCHES[:, 0], "b": BATCHES[:, 1], "time": np.arange(10)}
    dataset = tf.data.Dataset.from_tensor_slices((features, np.zeros(10))).map(insert)
    return tf.data.make_one_shot_iterator(dataset.map(after) if after else dataset).get_next()


def check_training(table, results, keys):
    loss = sum(map(loss_of, results))
    step, reference = OPTIMIZERS["adagrad"][0]().minimize(loss), ReferenceTable(table)
    with started_session() as session:
        for batch in keys:
            assert_allclose(session.run([loss, step])[0], reference.train(batch), rtol=1e-5)
    assert table.size() == len(reference.rows)


def prepares_in_the_step():
    return any(op.type == "MxRecPrepare" for op in tf.get_default_graph().get_operations())


@pytest.mark.releases
@pytest.mark.parametrize("used", [1, 2])
def test_feature_specs(used):
    table, (features, _) = make_table(tier="ddr"), next_batch(get_asc_insert_func(SPECS))
    results = [sparse_lookup(table, spec, batch=features) for spec in SPECS[:used]]
    check_training(table, results, BATCHES[:, :used])
    assert prepares_in_the_step() == (used == 1)


def test_indexes_and_names():
    dataset = tf.data.Dataset.from_tensor_slices((np.zeros(10), BATCHES))
    insert = get_asc_insert_func(args_index_list=[1], table_names=["items"])
    table, batch = make_table(), tf.data.make_one_shot_iterator(dataset.map(insert)).get_next()
    check_training(table, [sparse_lookup(table, batch[1], batch=batch)], BATCHES)
    assert not prepares_in_the_step()


def test_a_spec_carries_its_thresholds_and_timestamp():
    spec = FeatureSpec("a", "items", access_threshold=3, eviction_threshold=5)
    batch = next_batch(get_asc_insert_func([spec, FeatureSpec("time", is_timestamp=True)]))
    table = make_table()
    rows = sparse_lookup(table, spec, batch=batch, is_grad=False)
    with started_session() as session:
        for _ in BATCHES:
            session.run(rows)
    assert table.size() == (np.bincount(BATCHES[:, 0].ravel()) >= 3).sum()


def test_keys_that_change_after_they_were_prepared_are_an_error():
    batch = next_batch(get_asc_insert_func(SPECS[0]), lambda f, label: {**f, "a": f["a"] + 1})
    rows = sparse_lookup(make_table(), SPECS[0], batch=batch, is_grad=False)
    with started_session() as session, pytest.raises(
        tf.errors.InvalidArgumentError, match="last map"
    ):
        session.run(rows)


def test_mistakes_with_specs():
    with pytest.raises(ValueError, match="either tgt_key_specs"):
        get_asc_insert_func(SPECS, [0], ["items"])
    with pytest.raises(KeyError, match="no 'missing'"):
        next_batch(get_asc_insert_func(FeatureSpec("missing")))
    with pytest.raises(ValueError, match="needs batch="):
        sparse_lookup(make_table(), SPECS[0])


def test_the_config_is_a_view_of_the_settings_and_the_graph():
    init(use_dynamic=False, use_dynamic_expansion=True)
    config = ConfigInitializer.get_instance()
    assert config.use_static and config.use_dynamic_expansion
    terminate_config_initializer()
    params = config.train_params_config
    assert params.get_training_mode_channel_id(True) is params.get_initializer(True) is None
    params.ascend_global_hashtable_collection, config.if_load = "mine", True
    model = Model()
    config.optimizer_config.optimizer_instance = model.optimizer
    assert tf.get_collection("mine") == [model.table.variable] and config.if_load
    assert [params.get_training_mode_channel_id(mode) for mode in (True, False)] == [0, 1]
    assert model.table.variable.op.name == "items" and not tf.trainable_variables()
    with tf.Graph().as_default():
        assert config.optimizer_config.optimizer_instance is None


def test_helper_imports(caplog):
    assert (mx_rec.util.get_rank_id(), hccl_info.get_rank_size()) == (0, 1)
    assert mx_rec.version() == mx_rec.__version__
    assert All2allGradientsOp.mapping("sum_gradients") is All2allGradientsOp.SUM_GRADIENTS
    LoggingProxy.warning("%d keys", 3)
    assert "3 keys" in caplog.text
