"""Tables that keep their keys' strings, and `fingerprint`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mx_rec
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.util.initialize import init
from tests.support.models import TIERS, loss_of, make_table, zipf_batches
from tests.support.reference import OPTIMIZERS
from tests.support.words import ODD, WordJob, saved_words, words_of

BATCHES = [words_of(batch) for batch in zipf_batches(12)]


def seen(batches):
    return {word for batch in batches for word in np.array(batch, object).flat} - {b""}


@pytest.mark.releases
def test_fingerprints_are_the_same_at_once_and_in_a_graph():
    in_graph = mx_rec.fingerprint(tf.constant([ODD, ODD]))
    ragged = mx_rec.fingerprint(tf.ragged.constant([["a"], ["", "é"]]))
    with tf.Session() as session:
        assert_array_equal(session.run(in_graph), mx_rec.fingerprint([ODD, ODD]))
        stock = session.run(tf.bitcast(tf.fingerprint(["a", "é"]), tf.int64)).tolist()
        assert session.run(ragged).to_list() == [stock[:1], [-1, stock[1]]]
    assert len(set(mx_rec.fingerprint(ODD))) == len(ODD)
    assert mx_rec.fingerprint("é") == mx_rec.fingerprint(np.array(["é"]))[0] == stock[1]
    assert mx_rec.fingerprint([]).dtype == np.int64
    for bad in (7, ["a", None], tf.constant([1])):
        with pytest.raises(TypeError, match="str"):
            mx_rec.fingerprint(bad)


@pytest.mark.card
@pytest.mark.gpu_path
@pytest.mark.parametrize("tier", TIERS)
def test_strings_follow_their_rows_through_increments_and_a_resume(tier):
    init(incremental_saves=5)
    job = WordJob(tier=tier).train(BATCHES[:8])
    job.save("run/model", 1)
    prefix = job.train([ODD, [], [b""]]).save("run/model", 2)
    assert open_checkpoint(prefix).table("items").increments == 1
    assert set(saved_words(prefix)) == seen([*BATCHES[:8], ODD])
    resumed = WordJob(tier="ddr").restore(prefix).train(BATCHES[8:])
    saved = saved_words(resumed.save("run/model", 3))
    assert set(saved) == seen([*BATCHES, ODD])
    plain = WordJob(keep_strings=False).train([*BATCHES[:8], ODD, *BATCHES[8:]])
    assert_array_equal(list(saved.values()), plain.rows(list(saved)))
    assert open_checkpoint(plain.save("plain/model")).table("items").version == 2


@pytest.mark.card
def test_only_keys_with_rows_have_strings():
    init(incremental_saves=5)
    job = WordJob(history={"access_threshold": 2, "eviction_threshold": 10})
    job.train([["once", "twice", "old", "old"], ["twice", "back", "back"]], time=1).rows(["read"])
    assert set(saved_words(job.save("run/model", 1))) == {b"twice", b"old", b"back"}
    job.train([["twice"]], time=20).session.run(job.evict)
    assert job.table.stats()["strings"] == 1
    job.train([["back", "back"]], time=21)
    assert set(saved_words(job.save("run/model", 2))) == {b"twice", b"back"}


def test_a_failed_step_leaves_no_strings():
    job = WordJob(device_vocabulary_size=2).train([["a"]])
    with pytest.raises(tf.errors.ResourceExhaustedError):
        job.train([["b", "c"]])
    assert set(saved_words(job.train([["d"]]).save())) == {b"a", b"d"}
    assert job.table.stats()["strings"] == 2


@pytest.mark.releases
def test_a_rewritten_pipeline_keeps_the_strings_of_the_steps_that_ran():
    lines = [b" ".join(batch.ravel()[:6]) for batch in BATCHES]
    dataset = tf.data.Dataset.from_tensor_slices(lines).batch(1).prefetch(4)
    text = tf.data.make_one_shot_iterator(dataset).get_next()
    table = make_table(key_dtype=tf.string, keep_strings=True, tier="ddr")
    bags = sparse_lookup(table, tf.strings.split(text), combiner="sum")
    loss = loss_of(bags) + loss_of(sparse_lookup(table, text))
    train = OPTIMIZERS["sgd"][0]().minimize(loss, var_list=[table.variable])
    saver, hook = tf.train.Saver(), GraphModifierHook()
    with tf.train.SingularMonitoredSession([hook]) as session:
        for _ in range(3):
            session.run(train)
        prefix = saver.save(session.raw_session(), "./model", write_meta_graph=False)
    assert set(saved_words(prefix)) == {*lines[:3], *b" ".join(lines[:3]).split()}
    assert any(op.type == "MxRecOfferStrings" for op in tf.get_default_graph().get_operations())


@pytest.mark.parametrize("cache", [2, 1000])
def test_a_table_that_is_only_read_passes_its_strings_on(cache):
    first = WordJob().train([*BATCHES, ODD]).save("run/model")
    reader = WordJob(is_train=False, device_vocabulary_size=cache).restore(first)
    assert saved_words(reader.save("export/model")) == saved_words(first)


def test_a_table_takes_up_and_gives_up_keeping_strings(capfd, caplog):
    prefix = WordJob(keep_strings=False).train([["a", "b"]]).save("plain/model")
    prefix = WordJob().restore(prefix).train([["b", "c"]]).save("kept/model")
    chunk, found = open_checkpoint(prefix).table("items").index().lookup(["a", "b", "c", "d"])
    assert chunk.strings.tolist() == [b"", b"b", b"c", b""] and found.tolist() == [1, 1, 1, 0]
    WordJob(keep_strings=False).restore(prefix)
    said = capfd.readouterr().err + caplog.text
    assert "empty until the key is trained" in said and "pass keep_strings=True" in said


def test_only_string_keys_have_strings_to_keep():
    with pytest.raises(ValueError, match="keep_strings of table 'items' needs key_dtype"):
        make_table(keep_strings=True)


def operations(job):
    table, job.given = job.table, tf.placeholder(tf.float32, [None, 4])
    return {
        "assign": table.assign(job.ids, job.given),
        "remove": table.remove(job.ids),
        "export": table.export(),
        "top_k": table.top_k(job.given, 3),
    }


def check_operations(job, own=lambda batch: batch, barrier=lambda: None):
    """`own` gives this rank's part of a batch."""
    assert job.session.run(job.more["export"])[0].tolist() == []
    assert job.session.run(job.more["top_k"], {job.given: np.eye(4)})[1].tolist() == [[b""] * 3] * 4
    barrier()
    job.train(map(own, BATCHES))
    rows = 100 * np.eye(7, 4) + np.arange(7)[:, None] * 10
    job.session.run(job.more["assign"], {job.ids: np.array(ODD, object), job.given: rows})
    assert job.run(job.more["remove"], [ODD[-2], BATCHES[0][0, 0], b"unknown"]) == 2
    words, rows = job.session.run(job.more["export"])
    assert set(words) == seen([*BATCHES, ODD]) - {ODD[-2], BATCHES[0][0, 0]}
    keys = mx_rec.fingerprint(words).tolist()
    assert keys == sorted(set(keys))
    assert_array_equal(rows, job.rows(words))
    _, best = job.session.run(job.more["top_k"], {job.given: np.eye(4)})
    assert best.tolist() == [[word, ODD[6], ODD[4]] for word in ODD[:4]]
    return dict(zip(words, rows.tolist()))


@pytest.mark.card
@pytest.mark.gpu_path
@pytest.mark.releases
def test_a_live_table_takes_and_gives_strings():
    job = WordJob(tier="ssd", more=operations)
    expected = check_operations(job)
    assert saved_words(job.save()) == expected

    def reads(job):
        return job.table.export(), job.table.top_k([0, 1, 0, 0], 1)[1]

    in_files = WordJob(is_train=False, device_vocabulary_size=2, more=reads).restore("./model")
    (words, _), best = in_files.session.run(in_files.more)
    assert words.tolist() == list(expected) and best.tolist() == [ODD[1]]


@pytest.mark.releases
def test_a_table_takes_back_the_fingerprints_that_it_gives():
    table, copy = (make_table(name, 2, key_dtype=tf.string) for name in ("items", "copy"))
    fill = table.assign(["ann", "bob", "cy"], [[1, 0], [0, 1], [2, 2]])
    mirror, best = copy.assign(*table.export()), copy.remove(copy.top_k([1, 1], 1)[1])
    listed, ids = copy.remove(mx_rec.fingerprint(["bob"]).tolist()), copy.remove([7, -1])
    rows, none = sparse_lookup(copy, ["ann", "bob", "cy"], is_train=False), copy.remove([-1])
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        assert [session.run(op) for op in (fill, mirror, best, listed, none)][2:] == [1, 1, 0]
        assert session.run(rows).tolist() == [[1, 0], [0, 0], [0, 0]]
        with pytest.raises(tf.errors.InvalidArgumentError, match="too small to be their finger"):
            session.run(ids)
