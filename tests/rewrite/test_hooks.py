"""The ways into the rewrite, the step caps, and the slicer hooks."""

import gc
import logging
import weakref

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.constants.constants import ASCEND_CUTTING_POINT_INITIALIZER
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph import GraphModifierHook, LookupSubgraphSlicerHook, OrphanLookupKeySlicerHook
from mx_rec.graph.acg_push_ops import ACGPushOpsToDatasetHook
from mx_rec.graph.merge_lookup import do_merge_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.util.initialize import ConfigInitializer, init
from tests.rewrite.harness import (
    STEPS,
    both_ways,
    columns,
    dataset,
    drain,
    executed,
    one_shot_batch,
    parsed,
    started,
    train_op,
    trained,
)
from tests.support.models import initialized_session, loss_of, make_table


def run_with(hooks, fetches):
    """The results of every step, and the report."""
    modifier, results = GraphModifierHook(), []
    with tf.train.MonitoredSession(hooks=[*hooks, modifier]) as session:
        while len(results) < 100:
            results.append(session.run(fetches))
    return results, modifier.report


@pytest.mark.releases
def test_any_graph_can_be_rewritten(graph):
    with tf.Graph().as_default() as other:
        fetches, start = trained(parsed(one_shot_batch())), tf.global_variables_initializer()
    with tf.device("/device:CPU:7"), tf.name_scope("caller"):
        assert modify_graph_and_start_emb_cache(other).lookups[0].is_prepared_ahead
    assert not graph.get_operations()
    with tf.Session(graph=other) as session:
        session.run(start)
        assert len(drain(session, fetches)) == STEPS


def test_with_no_lookups_it_warns_and_does_nothing(graph, caplog):
    with caplog.at_level(logging.WARNING, "mx_rec"):
        assert not modify_graph_and_start_emb_cache(dump_graph=True).lookups
    assert "no sparse_lookup" in caplog.text and not graph.get_operations()


@pytest.mark.parametrize(
    "call",
    [
        lambda: modify_graph_and_start_emb_cache(True),
        lambda: GraphModifierHook(dump_graph="folder"),
        lambda: LookupSubgraphSlicerHook("PyFunc"),
        lambda: LookupSubgraphSlicerHook([]),
        lambda: do_merge_lookup("train"),
    ],
)
def test_bad_arguments_are_named(call):
    with pytest.raises(TypeError, match=r"^(full_graph|dump_graph|op_types|is_train) must be"):
        call()


@pytest.mark.smoke
def test_a_rec_sdk_program_gets_its_initializers_and_batches():
    table, iterators, fetches = make_table(), {}, {}
    for is_train in (True, False):
        iterators[is_train] = tf.data.make_initializable_iterator(dataset(is_train))
        rows = sparse_lookup(table, parsed(iterators[is_train].get_next()), is_train=is_train)
        fetches[is_train] = train_op(loss_of(rows)) if is_train else rows
        do_merge_lookup(is_train)
    modify_graph_and_start_emb_cache()
    config = ConfigInitializer.get_instance().train_params_config
    assert len(tf.get_collection(ASCEND_CUTTING_POINT_INITIALIZER)) == 2
    with initialized_session() as session:
        for is_train in (True, False):
            session.run(config.get_initializer(is_train))
            steps = drain(session, [fetches[is_train], config.get_target_batch(is_train)["id"]])
            assert np.array_equal(np.concatenate([s[1] for s in steps]), columns(is_train)["id"])


@pytest.mark.releases
def test_the_target_batch_outlives_the_iterator_object():
    batch = one_shot_batch()
    trained(parsed(batch))
    gc.collect()
    with started(True)[1] as session:
        found = ConfigInitializer.get_instance().train_params_config.get_target_batch(True)
        assert found.keys() == batch.keys() and found["row"] is not batch["row"]
        assert session.run(found["row"]).tolist() == [0, 1, 2, 3]


@pytest.mark.smoke
def test_the_hook_starts_an_iterator_unless_the_program_has():
    iterators = [tf.data.make_initializable_iterator(dataset()) for _ in range(2)]
    batches = [iterator.get_next() for iterator in iterators]
    fetches = trained(*map(parsed, batches))["train"], [batch["row"][0] for batch in batches]

    class SkipOne(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            session.run(iterators[1].initializer)
            session.run(batches[1])

    with tf.train.MonitoredSession(hooks=[SkipOne(), GraphModifierHook()]) as session:
        assert session.run(fetches)[1] == [0, 4]


@pytest.mark.parametrize("way", ["rewritten", "left", "modify_graph=False", "start_asc_pipeline"])
@pytest.mark.releases
def test_step_caps_hold(way):
    init(max_steps=4, eval_steps=2)
    table, endless = make_table(), dataset().repeat()
    training, evaluation = (
        tf.data.make_one_shot_iterator(endless),
        tf.data.make_initializable_iterator(endless),
    )
    step = train_op(loss_of(sparse_lookup(table, parsed(training.get_next()))))
    rows = sparse_lookup(table, parsed(evaluation.get_next()), is_train=False)
    if way == "left":
        training.get_next(), evaluation.get_next()
    if way == "modify_graph=False":
        GraphModifierHook(modify_graph=False).begin()
    report, session = started(way != "start_asc_pipeline")
    if report:
        assert [pipeline.step_cap for pipeline in report.pipelines] == [4, 2]
        assert {lookup.is_prepared_ahead for lookup in report.lookups} == {way == "rewritten"}
    with session:
        assert len(drain(session, step)) == 4
        for _ in range(2):
            session.run(evaluation.initializer)
            assert len(drain(session, rows)) == 2


def test_a_cap_with_no_iterator_is_reported(caplog):
    init(max_steps=3)
    trained(tf.placeholder(tf.int64, [None]))
    with caplog.at_level(logging.WARNING, "mx_rec"):
        modify_graph_and_start_emb_cache()
    assert "max_steps has no effect" in caplog.text


@pytest.mark.releases
def test_a_named_py_func_moves_and_runs_once_for_each_batch():
    init(prepare_threads=4)
    calls = []

    def shift(rows):
        calls.append(rows[0])
        return rows + 1

    shifted = tf.py_func(shift, [one_shot_batch()["row"]], tf.int64)
    keys = tf.reshape(shifted, [-1])
    fetches = trained(keys), keys, keys * 1
    results, report = run_with([LookupSubgraphSlicerHook(["PyFunc"])], fetches)
    assert report.lookups[0].is_prepared_ahead and calls == list(range(0, 22, 4))
    assert results[1][1].tolist() == results[1][2].tolist() == [5, 6, 7, 8]
    with pytest.raises(ValueError, match="not fetchable"), tf.Session() as session:
        session.run(shifted)


@pytest.mark.releases
def test_a_named_random_op_gives_the_keys_and_the_model_one_draw():
    noise = tf.random.uniform([], 0, 10**9, tf.int64)
    batch = one_shot_batch()
    keys = batch["row"] + noise
    fetches = trained(keys), keys - noise, batch["row"]
    results, report = run_with([LookupSubgraphSlicerHook(["RandomUniformInt"])], fetches)
    assert report.lookups[0].is_prepared_ahead and len(results) == STEPS
    assert all(np.array_equal(rows, expected) for _, rows, expected in results)


def test_a_named_op_that_two_iterators_need_stays():
    noise = tf.random.uniform([], 0, 10**9, tf.int64)
    table = make_table()
    rows = [sparse_lookup(table, parsed(one_shot_batch()) + noise, is_grad=False) for _ in range(2)]
    results, report = run_with([LookupSubgraphSlicerHook(["RandomUniformInt"])], rows)
    assert "two iterators" in str(report) and len(results) == STEPS
    assert all(np.array_equal(*step) for step in results)


@pytest.mark.releases
def test_the_old_hook_moves_parsing_that_feeds_no_lookup(tmp_path):
    batch = one_shot_batch()
    fetches = trained(batch["id"]), tf.strings.to_number(batch["text"]) * 2
    ACGPushOpsToDatasetHook(dump_graph=True).begin()
    with started(True)[1] as session:
        assert "StringToNumber" not in executed(session, fetches).values()
        assert np.array_equal(session.run(fetches)[1], columns()["id"][4:8] * 2)
    assert (tmp_path / "export_graph" / "report.json").exists()


@pytest.mark.parametrize("is_asked", [False, True])
def test_orphan_keys_move_when_asked(is_asked):
    def build():
        if is_asked:
            OrphanLookupKeySlicerHook().begin()
        return trained(parsed(one_shot_batch()), tf.range(3, dtype=tf.int64) * 5)

    assert both_ways(build).is_ahead == [True, is_asked]


def test_a_slicer_hook_after_the_modifier_is_an_error():
    trained(parsed(one_shot_batch()))
    with pytest.raises(RuntimeError, match="List it before GraphModifierHook"):
        tf.train.MonitoredSession(hooks=[GraphModifierHook(), OrphanLookupKeySlicerHook()])


def test_a_misspelt_op_type_is_reported(caplog):
    with caplog.at_level(logging.WARNING, "mx_rec"):
        LookupSubgraphSlicerHook(["PyFunc", "py_func"]).begin()
    assert "'py_func'" in caplog.text and "'PyFunc'" not in caplog.text


def estimator(folder, graphs):
    def model_fn(features, mode):
        graphs.append(weakref.ref(tf.get_default_graph()))
        is_train = mode == tf.estimator.ModeKeys.TRAIN
        rows = sparse_lookup(make_table(tier="ddr"), parsed(features), is_train=is_train)
        loss = loss_of(rows)
        return tf.estimator.EstimatorSpec(
            mode, {"rows": rows, "row": features["row"]}, loss, train_op(loss) if is_train else None
        )

    config = tf.estimator.RunConfig(folder, 1, save_checkpoints_steps=4, save_summary_steps=0)
    return tf.estimator.Estimator(model_fn, config=config)


def shuffled():
    return dataset().shuffle(9, seed=1).repeat()


@pytest.mark.estimator
@pytest.mark.releases
def test_an_estimator_trains_evaluates_and_predicts_the_same_either_way():
    init(eval_steps=STEPS)
    results = []
    for moves in (False, True):
        hooks, model = [GraphModifierHook(modify_graph=moves)], estimator(str(moves), [])
        model.train(shuffled, hooks, steps=3)
        assert hooks[0].report.lookups[0].is_prepared_ahead == moves
        loss = model.evaluate(shuffled, hooks=hooks)["loss"]
        predicted = list(model.predict(dataset, hooks=hooks))
        assert [example["row"] for example in predicted] == list(range(22))
        results.append((loss, [example["rows"].tolist() for example in predicted]))
    assert results[0] == results[1] and np.any(results[0][1])


@pytest.mark.estimator
def test_hooks_keep_no_graph_alive_over_many_rounds():
    graphs = []
    model = estimator("model", graphs)
    hooks = [LookupSubgraphSlicerHook(["PyFunc"]), OrphanLookupKeySlicerHook(), GraphModifierHook()]
    metrics, _ = tf.estimator.train_and_evaluate(
        model,
        tf.estimator.TrainSpec(shuffled, 24, hooks),
        tf.estimator.EvalSpec(dataset, None, hooks=hooks, start_delay_secs=0, throttle_secs=0),
    )
    assert metrics["global_step"] == 24 and len(graphs) >= 7
    gc.collect()
    assert not [graph for graph in graphs if graph() is not None]
