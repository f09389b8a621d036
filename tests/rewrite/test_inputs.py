"""Every way in which a program can read its batches."""

import os
import threading

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.util.initialize import init
from tests.rewrite.harness import (
    STEPS,
    both_ways,
    columns,
    dataset,
    drain,
    one_shot_batch,
    parsed,
    started,
    train_op,
    trained,
    vocabulary,
)
from tests.support.models import loss_of, make_table

pytestmark = pytest.mark.releases


def structure():
    return tf.data.get_output_types(dataset()), tf.data.get_output_shapes(dataset())


def test_an_initializer_takes_feeds_and_can_run_at_any_step():
    def build():
        skipped = tf.placeholder(tf.int64, [])
        iterator = tf.data.make_initializable_iterator(dataset().skip(skipped))
        return iterator.initializer, skipped, trained(parsed(iterator.get_next()))

    def run(session, model):
        initializer, skipped, fetches = model
        session.run(initializer, {skipped: 0})
        first = session.run(fetches)
        session.run(initializer, {skipped: 4})
        return [first, *drain(session, fetches)]

    outcome = both_ways(build, run)
    assert outcome.is_ahead == [True] and len(outcome.results) == 3


def test_one_iterator_switches_between_training_and_evaluation():
    def build():
        iterator = tf.data.Iterator.from_structure(*structure())
        starts = [iterator.make_initializer(dataset(seed)) for seed in (0, 1)]
        keys, table = parsed(iterator.get_next()) % 9, make_table(tier="ddr")
        train = train_op(loss_of(sparse_lookup(table, keys)))
        return starts, [train, sparse_lookup(table, keys + 1, is_train=False)]

    def run(session, model):
        results = []
        for start, fetch in [*zip(*model)] * 2:
            session.run(start)
            results += [session.run(fetch) for _ in range(4)]
        return results

    outcome = both_ways(build, run)
    assert outcome.is_ahead == [True, True] and np.any(outcome.results[-1] != 0)


def test_keys_that_mix_two_iterators_move_up_to_where_they_meet():
    def build():
        left, right = parsed(one_shot_batch()), parsed(one_shot_batch(dataset(1)))
        return trained(tf.add(left, right, name="meeting") % 50, right)

    outcome = both_ways(build)
    assert outcome.is_ahead == [False, True]
    assert {"parse", "parse_1"} <= outcome.moved
    assert "two iterators" in outcome.stayed["meeting"].reason


def test_a_string_handle_names_replaced_iterators_and_later_ones():
    def build():
        handle = tf.placeholder(tf.string, [])
        batch = tf.data.Iterator.from_string_handle(handle, *structure()).get_next()
        known = [
            tf.data.make_one_shot_iterator(dataset()),
            tf.data.make_initializable_iterator(dataset(1)),
        ]
        return handle, known, [trained(parsed(batch)), batch["row"]]

    def run(session, model):
        handle, known, fetches = model
        session.run(known[1].initializer)
        later = tf.data.make_one_shot_iterator(dataset(2))
        handles = session.run([iterator.string_handle() for iterator in (*known, later)])
        return [session.run(fetches, {handle: chosen}) for chosen in handles * 3]

    assert both_ways(build, run).is_ahead == [True]


def test_the_pipeline_behind_a_string_handle_runs_ahead():
    reached = threading.Event()

    def generate():
        yield from [[1], [2], [3]]
        reached.set()

    handle = tf.placeholder(tf.string, [])
    iterator = tf.data.make_one_shot_iterator(tf.data.Dataset.from_generator(generate, tf.int64))
    fetches = trained(tf.data.Iterator.from_string_handle(handle, tf.int64).get_next() + 1)
    with started(True)[1] as session:
        session.run(fetches, {handle: session.run(iterator.string_handle())})
        assert reached.wait(30)


@pytest.mark.parametrize("is_guarded", [False, True])
def test_an_optional_batch(is_guarded, control_flow):
    def build():
        iterator = tf.data.make_one_shot_iterator(dataset())
        optional = tf.data.experimental.get_next_as_optional(iterator)
        has_value = optional.has_value()
        if not is_guarded:
            return has_value, trained(parsed(optional.get_value()))
        none = tf.constant([-1], tf.int64)
        keys = tf.cond(has_value, lambda: parsed(optional.get_value()), lambda: none)
        return has_value, trained(keys)

    def run(session, model):
        steps = [session.run(model) for _ in range(STEPS + is_guarded)]
        assert not session.run(model[0])
        return steps

    outcome = both_ways(build, run)
    assert outcome.is_ahead == [True]
    assert [step[0] for step in outcome.results] == [True] * STEPS + [False] * is_guarded


@pytest.mark.smoke
def test_nested_sparse_and_ragged_batches_with_an_empty_last_one():
    def nest(batch):
        lists = tf.ragged.range(batch["id"] % 3)
        return {"a": ({"sparse": lists.to_sparse()}, lists)}, batch["row"]

    def build():
        empty = tf.data.Dataset.from_tensors({k: v[:0] for k, v in columns().items()})
        data = dataset().concatenate(empty).map(tf.autograph.experimental.do_not_convert(nest))
        features, rows = one_shot_batch(data)
        table, (inner, lists) = make_table(), features["a"]
        pooled = [sparse_lookup(table, ids, combiner="mean") for ids in (inner["sparse"], lists)]
        return pooled, train_op(loss_of(pooled[0] + pooled[1])), rows, inner["sparse"].values

    outcome = both_ways(build)
    assert outcome.is_ahead == [True, True]
    assert [len(step[2]) for step in outcome.results] == [4, 4, 4, 4, 4, 2, 0]


def test_a_declared_batch_size_does_not_refuse_the_short_batch(accelerator):
    if accelerator == "static":
        pytest.skip("static shapes hold a batch to its declared size")

    def build():
        keys = parsed(one_shot_batch())
        keys.set_shape([4])
        return trained(keys)

    assert len(both_ways(build).results) == STEPS


@pytest.mark.parametrize(
    "settings",
    [
        {"prepare_threads": 4},
        {"prefetch_batches": 0},
        {"pipeline_threads": 2, "pipeline_cpus": [min(os.sched_getaffinity(0))]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_batches_keep_their_order_under_any_options(settings):
    init(**settings)

    def build():
        options = tf.data.Options()
        options.experimental_deterministic = False
        options.experimental_optimization.map_parallelization = False
        batch = one_shot_batch(dataset().with_options(options))
        slow = tf.cast(tf.equal(batch["row"][0], 0), tf.int32) * 2000
        _, keys = tf.while_loop(lambda i, _: i < slow, lambda i, x: (i + 1, x), [0, parsed(batch)])
        return trained(keys), batch["row"]

    outcome = both_ways(build)
    assert outcome.is_ahead == [True]
    assert np.concatenate([rows for _, rows in outcome.results]).tolist() == list(range(22))


def test_two_readers_of_one_iterator_share_its_batches():
    def build():
        iterator = tf.data.make_one_shot_iterator(dataset())
        return trained(parsed(iterator.get_next())), iterator.get_next()["row"]

    outcome = both_ways(build, lambda session, model: [session.run(part) for part in model * 2])
    assert "also used by" in outcome.report.pipelines[0].left_because
    assert outcome.results[3].tolist() == [12, 13, 14, 15]


def saveable_model():
    iterator = tf.data.make_one_shot_iterator(dataset())
    batch = iterator.get_next()
    saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
    tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, saveable)
    return trained(parsed(batch))["train"], batch["row"]


@pytest.mark.smoke
def test_a_checkpointed_iterator_resumes_at_the_next_batch():
    seen = []
    for _ in range(2):
        with tf.Graph().as_default():
            fetches, hook = saveable_model(), GraphModifierHook()
            saving = tf.train.CheckpointSaverHook("model", save_steps=100, saver=tf.train.Saver())
            creator = tf.train.ChiefSessionCreator(checkpoint_dir="model")
            with tf.train.MonitoredSession(creator, [hook, saving]) as session:
                seen += [row for _ in range(2) for row in session.run(fetches)[1]]
    assert seen == list(range(16))
    assert "is checkpointed" in str(hook.report)


@pytest.mark.estimator
def test_an_estimator_that_checkpoints_its_input_resumes_at_the_next_batch():
    seen = []

    def model_fn(features, mode):
        step = trained(parsed(features))["train"]
        noted = tf.py_func(lambda rows: seen.extend(rows), [features["row"]], [])
        return tf.estimator.EstimatorSpec(
            mode, loss=tf.constant(0.0), train_op=tf.group(step, noted)
        )

    model = tf.estimator.Estimator(model_fn, "model")
    for _ in range(2):
        hooks = [tf.data.experimental.CheckpointInputPipelineHook(model), GraphModifierHook()]
        model.train(dataset, hooks, steps=2)
    assert seen == list(range(16))


@pytest.mark.parametrize("use", ["save", "initialize", "read"])
def test_a_new_use_of_a_replaced_iterator_is_refused(use):
    iterator = tf.data.make_initializable_iterator(dataset())
    trained(parsed(iterator.get_next()))
    with started(True)[1] as session:
        session.run(iterator.initializer)
        with pytest.raises(tf.errors.OpError, match="before the rewrite"):
            if use == "save":
                saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
                tf.train.Saver([saveable]).save(session, "./iterator")
            else:
                session.run(
                    iterator.get_next() if use == "read" else iterator.make_initializer(dataset())
                )


def test_a_vocabulary_may_be_initialized_after_the_iterator():
    iterator = tf.data.make_initializable_iterator(dataset())
    keys = vocabulary(list(columns()["text"][:4])).lookup(iterator.get_next()["text"])
    fetches = trained(keys), keys + 0
    hook = GraphModifierHook()
    hook.begin()
    with tf.Session() as session:
        session.run(iterator.initializer)
        session.run(tf.global_variables_initializer())
        session.run(tf.tables_initializer())
        assert session.run(fetches)[1].tolist() == [0, 1, 2, 3]
    assert hook.report.lookups[0].is_prepared_ahead


@pytest.mark.parametrize("make", ["make_one_shot_iterator", "make_initializable_iterator"])
def test_a_vocabulary_in_the_pipeline_works_after_a_restore(make, tmp_path):
    (tmp_path / "words.txt").write_text("\n".join(columns()["text"][:4]))
    for steps in (1, 2):
        with tf.Graph().as_default():
            text = getattr(tf.data, make)(dataset()).get_next()["text"]
            lines = tf.lookup.TextFileInitializer("words.txt", tf.string, -2, tf.int64, -1)
            keys = tf.lookup.StaticVocabularyTable(lines, 5).lookup(text)
            fetches, hook = (trained(keys), keys + 0), GraphModifierHook()
            with tf.train.MonitoredTrainingSession(checkpoint_dir="model", hooks=[hook]) as session:
                assert session.run(fetches)[1].tolist() == [0, 1, 2, 3]
                assert session.run(tf.train.get_global_step()) == steps
        assert hook.report.lookups[0].is_prepared_ahead
