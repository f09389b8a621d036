"""ConvertHook, against the unconverted model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mx_rec.cli.main import main
from mx_rec.compat import tf
from mx_rec.config import conversion
from mx_rec.graph import ConvertHook
from mx_rec.graph.report import Report
from mx_rec.saver.checkpoint import open_checkpoint
from tests.convert.support import (
    DIM,
    ROWS,
    SMALL_CACHE,
    STEPS,
    batches,
    digests,
    embedding,
    loss_of,
    run,
    simple,
    trained,
)

lookup = tf.nn.embedding_lookup
both_kinds = pytest.mark.parametrize("resource", [False, True], ids=["ref", "resource"])
OPTIMIZERS = {
    "sgd": lambda: tf.train.GradientDescentOptimizer(
        tf.train.exponential_decay(0.1, tf.train.get_or_create_global_step(), 1, 0.8)
    ),
    "adagrad": lambda: tf.train.AdagradOptimizer(0.3, initial_accumulator_value=0.4),
    "ftrl": lambda: tf.train.FtrlOptimizer(
        0.3, -0.6, 0.2, 0.01, 0.02, l2_shrinkage_regularization_strength=0.03
    ),
    "momentum": lambda: tf.train.MomentumOptimizer(0.05, 0.9, use_nesterov=True),
}


def assert_same_training(build, tables=1, resumes=False, **options):
    """From the unconverted model's checkpoint, and then from the converted one's."""
    run(build, save="old/model", steps=2)
    expected = run(build, restore="old/model", steps=STEPS + 2)
    hook = ConvertHook(**{**SMALL_CACHE, **options})
    losses = [*run(build, hook, restore="old/model", save="new/model", steps=STEPS)]
    assert sum(each.table is not None for each in hook.report.variables) == tables, hook.report
    if resumes:
        losses += [*run(build, hook, restore="new/model", steps=2)]
    np.testing.assert_allclose(losses, expected[: len(losses)], rtol=2e-5, atol=2e-5)
    return hook.report


@pytest.mark.releases
@pytest.mark.parametrize(
    ("optimizer", "resource"),
    [("sgd", False), ("sgd", True), ("adagrad", False), ("ftrl", True), ("momentum", True)],
)
def test_each_optimizer_gives_the_same_losses(resource, optimizer):
    report = assert_same_training(
        lambda: simple(resource, OPTIMIZERS[optimizer]()), resumes=resource
    )
    assert all(each.is_prepared_ahead for each in report.lookups)
    assert all(len(shape) < 2 for _, shape in tf.train.list_variables("new/model"))


@pytest.mark.parametrize("optimizer", ["adagrad", "momentum"])
def test_16_bit_rows_change_the_losses_only_by_rounding(optimizer):
    def build():
        return simple(True, OPTIMIZERS[optimizer]())

    run(build, save="old/model", steps=2)
    hook = ConvertHook(**SMALL_CACHE, value_dtype=tf.float16)
    losses, expected = run(build, hook, restore="old/model"), run(build, restore="old/model")
    assert 1e-4 < np.abs(losses - expected).max() < 0.05


def several_lookups_clipped(resource):
    v, ids = embedding(resource=resource), batches()
    chained = tf.cast(tf.abs(lookup(v, ids[0])[:, 0]) > 0.3, tf.int32)
    loss = loss_of(lookup(v, ids, max_norm=0.7), tf.gather(v, ids[1] // 2), lookup(v, chained))
    optimizer = tf.train.AdagradOptimizer(0.3)
    gradients, variables = zip(*optimizer.compute_gradients(loss))
    return loss, optimizer.apply_gradients(zip(tf.clip_by_global_norm(gradients, 1)[0], variables))


def pooled(resource):
    v, ids = embedding(resource=resource), batches()
    bags = tf.sparse.from_dense(ids + 1)
    bags = tf.SparseTensor(bags.indices, bags.values - 1, bags.dense_shape)
    weights = tf.SparseTensor(bags.indices, tf.linspace(0.5, 2.0, 12), bags.dense_shape)
    with_gaps = tf.sparse.from_dense(ids * tf.constant([[1], [0], [-1], [1]], tf.int64))
    return trained(
        loss_of(
            tf.nn.embedding_lookup_sparse(v, bags, None, combiner="mean"),
            tf.nn.embedding_lookup_sparse(v, bags, weights, combiner="sqrtn"),
            tf.nn.safe_embedding_lookup_sparse(v, with_gaps, combiner="sum"),
        )
    )


def other_ranks(resource):
    ids = batches()
    bias, cube = embedding("b", [ROWS], resource), embedding("c", [ROWS, 2, 3], resource)
    frozen = embedding("f", resource=resource, trainable=False)
    return trained(loss_of(lookup(bias, ids), lookup(cube, ids), lookup(frozen, ids)))


def partitioned(resource, parts=3):
    v = embedding(resource=resource, partitioner=tf.fixed_size_partitioner(parts))
    return trained(loss_of(lookup(v, batches(), partition_strategy="div")))


@pytest.mark.releases
@pytest.mark.parametrize(
    ("build", "resource", "tables"),
    [
        (several_lookups_clipped, True, 1),
        (pooled, False, 1),
        (pooled, True, 1),
        (other_ranks, False, 3),
        (partitioned, False, 3),
    ],
)
def test_each_kind_of_lookup_gives_the_same_losses(resource, build, tables):
    assert_same_training(lambda: build(resource), tables)


def test_rows_come_from_other_partitions_and_spill_to_ssd():
    run(lambda: partitioned(True, 4), save="old/model")
    hook = ConvertHook(**SMALL_CACHE, host_vocabulary_size=50, ssd_data_path="ssd")
    losses = run(lambda: partitioned(True, 3), hook, restore="old/model")
    np.testing.assert_allclose(losses, run(lambda: partitioned(True, 3), restore="old/model"), 1e-5)
    assert hook.report.variables[0].sizes == (40, 50, 50)


@pytest.mark.releases
@both_kinds
def test_lazy_adam_is_adam_while_each_batch_has_the_same_ids(resource):
    def build():
        rows = lookup(embedding(resource=resource), [3, 5, 3])
        return trained(loss_of(rows), tf.train.AdamOptimizer(0.1, 0.8, 0.9, 1e-3))

    report = assert_same_training(build, lazy_adam=True, resumes=resource)
    assert "Its Adam is lazy." in report.variables[0].notes


def with_adam():
    return simple(optimizer=tf.train.AdamOptimizer())


def with_penalty():
    v = embedding()
    return trained(loss_of(lookup(v, batches())) + tf.nn.l2_loss(v))


def with_cond():
    v, ids = embedding(resource=False, trainable=False), batches()
    return trained(
        loss_of(tf.cond(ids[0, 0] > 7, lambda: lookup(v, ids), lambda: lookup(v, ids // 2)))
    )


def with_doubles():
    v = embedding(dtype=tf.float64)
    return trained(loss_of(tf.cast(lookup(v, batches()), tf.float32)))


def with_other_initializer():
    return trained(loss_of(lookup(embedding(initializer=tf.orthogonal_initializer()), batches())))


def with_chained_updates():
    loss, first = simple()
    with tf.control_dependencies([first]):
        return trained(2 * loss)


def with_assignment():
    loss, train = simple()
    (v,) = tf.trainable_variables("v")
    v.assign(tf.placeholder(tf.float32, v.shape))
    return loss, train


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (with_adam, "lazy_adam=True"),
        (with_penalty, "read whole by 'L2Loss'"),
        pytest.param(with_cond, "inside a tf.cond", marks=pytest.mark.releases),
        (with_doubles, "float64"),
        (with_other_initializer, "cannot compute row by row"),
        (with_chained_updates, "after another update of the same step"),
        (with_assignment, "is written by"),
    ],
)
def test_what_cannot_be_exact_stays_and_says_why(build, reason):
    hook = ConvertHook(min_rows=100)
    run(build, hook, save="new/model", steps=1)
    assert ("v", [ROWS, DIM]) in tf.train.list_variables("new/model")
    assert reason in str(hook.report) and hook.report.variables[0].table is None


def test_a_variable_on_a_parameter_server_stays():
    with tf.device(tf.train.replica_device_setter(ps_tasks=1)):
        simple()
    hook = ConvertHook(min_rows=100)
    hook.begin()
    assert "stays: it is on a parameter server" in str(hook.report)


@pytest.mark.releases
@both_kinds
def test_pretrained_rows_that_are_fed_are_never_passed_over(resource):
    fed, other = (embedding(name, resource=resource) for name in ("fed", "other"))
    rows = tf.stack([lookup(fed, [5]), lookup(other, [5])])
    hook, matrix = ConvertHook(min_rows=100), np.full([ROWS, DIM], 7)
    scaffold = tf.train.Scaffold(init_feed_dict={fed.initial_value: matrix})
    with tf.train.MonitoredTrainingSession(scaffold=scaffold, hooks=[hook]) as session:
        assert (session.run(rows)[0] == 7).all()
        with pytest.raises(ValueError, match=r"other/Initializer.* may not be fed"):
            session.run(scaffold.init_op, {other.initial_value: matrix})
    assert "'fed' [300, 4] stays: it is initialized by feeding" in str(hook.report)


def test_a_second_hook_cannot_bring_other_options():
    with_adam()
    for _ in range(2):
        ConvertHook(min_rows=100).begin()
    with pytest.raises(ValueError, match="converted already, with other options"):
        ConvertHook(min_rows=100, lazy_adam=True).begin()


def test_min_rows_and_exclude_choose_the_variables():
    hook = ConvertHook(min_rows=ROWS, exclude=["^c$"])
    run(lambda: other_ranks(True), hook, steps=0)
    assert [(v.table, v.stays_because) for v in hook.report.variables] == [
        ("b", None),
        (None, "is excluded"),
        ("f", None),
    ]
    hook = ConvertHook(min_rows=ROWS + 1)
    run(simple, hook, steps=0)
    assert hook.report.variables == ()


def test_the_graph_tool_says_why_and_opens_an_older_report(capsys):
    run(with_adam, ConvertHook(min_rows=100, dump_graph=True), steps=0)
    assert not main(["graph", "export_graph"])
    assert "Variable 'v' [300, 4] stays: it is trained by Adam" in capsys.readouterr().out
    hook = ConvertHook(min_rows=100, dump_graph=True)
    run(simple, hook, steps=0)
    assert not main(["graph", "export_graph"])
    assert "is table 'v'" in capsys.readouterr().out
    fields = json.loads(Path("export_graph/report.json").read_text())
    assert Report.from_json(json.dumps(fields)) == hook.report
    del fields["variables"]
    assert Report.from_json(json.dumps(fields)).lookups == hook.report.lookups


@pytest.mark.smoke
@both_kinds
def test_a_variable_too_big_for_ram_is_never_allocated(resource):
    def build():
        v = embedding(shape=[2**31 - 1, 256], resource=resource)
        return trained(loss_of(lookup(v, np.int64([5, 2**31 - 2]))))

    losses = run(build, ConvertHook(device_vocabulary_size=8), save="new/model")
    assert losses[-1] < losses[0] and open_checkpoint("new/model").table("v").size == 2


@pytest.mark.parametrize(
    ("initializer", "mean", "deviation"),
    [
        (tf.random_uniform_initializer(1, 3), 2, 3**-0.5),
        (tf.random_normal_initializer(-1, 2), -1, 2),
        (lambda shape, **_: 1 + tf.random.stateless_truncated_normal(shape, [1, 2]) / 2, 1, 0.44),
        (tf.constant_initializer(0.25), 0.25, 0),
    ],
)
def test_an_unseen_id_reads_the_row_that_training_starts_it_with(initializer, mean, deviation):
    v = embedding(shape=[5000, DIM], initializer=initializer)
    ids = tf.placeholder(tf.int32, [None])
    rows, read = lookup(v, ids), lookup(v, tf.range(5000))
    _, train = trained(loss_of(rows))
    with tf.train.MonitoredSession(hooks=[ConvertHook(min_rows=100)]) as session:
        before = session.run(read)
        assert (session.run([rows, train], {ids: [9, 4999]})[0] == before[[9, 4999]]).all()
        assert np.flatnonzero((session.run(read) != before).any(1)).tolist() == [9, 4999]
    assert abs(before.mean() - mean) <= 0.03 * deviation
    assert before.std() == pytest.approx(deviation, rel=0.03)


@pytest.mark.parametrize("bad", [-1, ROWS])
def test_an_id_out_of_range_fails_as_it_did(bad):
    def build():
        return trained(loss_of(lookup(embedding(), [0, bad])))

    for hook in (None, ConvertHook(min_rows=100)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"not in \[0, {ROWS}\)"):
            run(build, hook)


@pytest.mark.releases
@both_kinds
def test_what_was_built_before_the_conversion_still_works(resource, control_flow):
    matrix = np.random.RandomState(0).randn(ROWS, DIM).astype(np.float32)
    v = tf.get_variable("v", initializer=matrix, use_resource=resource)
    rows = tf.gather(v, [1, 2])
    loss, train = trained(loss_of(rows))
    tf.summary.scalar("zeros", tf.nn.zero_fraction(v))
    tf.summary.scalar("loss", loss)
    summaries, initializer = tf.summary.merge_all(), tf.global_variables_initializer()
    saver, missing = tf.train.Saver(), tf.report_uninitialized_variables()
    rows = tf.identity(rows) if resource else rows
    ConvertHook(min_rows=100).begin()
    with tf.Session() as session:
        session.run(initializer)
        assert not session.run(missing).size and (session.run(rows) == matrix[1:3]).all()
        assert [each.tag for each in tf.Summary.FromString(session.run(summaries)).value] == [
            "loss"
        ]
        saver.save(session, "new/model")
        session.run(train)
        assert (session.run(rows) != matrix[1:3]).all()
        saver.restore(session, "new/model")
        assert (session.run(rows) == matrix[1:3]).all()
        for stale in (v, v.initializer):
            with pytest.raises(tf.errors.OpError, match="was converted into table 'v'"):
                session.run(stale)
        with pytest.raises(ValueError, match="may not be fed"):
            session.run(rows, {v: matrix})


@pytest.mark.releases
def test_a_warm_start_that_was_applied_is_taken_over():
    def build():
        fetches = partitioned(False)
        tf.train.warm_start("old/model", ["v", "scale"])
        return fetches

    run(lambda: partitioned(False), save="old/model")
    np.testing.assert_allclose(run(build, ConvertHook(**SMALL_CACHE)), run(build), 1e-5)


def test_training_in_the_old_directory_keeps_the_old_checkpoints():
    def train(hooks):
        with tf.Graph().as_default():
            fetches = simple()
            with tf.train.MonitoredTrainingSession(
                checkpoint_dir="run",
                scaffold=tf.train.Scaffold(saver=tf.train.Saver(max_to_keep=2)),
                hooks=hooks,
                save_checkpoint_steps=1,
                save_summaries_steps=None,
            ) as session:
                return [session.run(fetches)[0] for _ in range(3)]

    train([])
    before, expected = digests("run"), run(simple, restore="run/model.ckpt-3", steps=3)
    np.testing.assert_allclose(train([ConvertHook(min_rows=100)]), expected, 1e-5)
    assert digests("run/unconverted") == before
    assert tf.train.latest_checkpoint("run/unconverted") == "run/unconverted/model.ckpt-3"


def test_a_checkpoint_that_is_damaged_or_of_another_model_is_refused():
    run(simple, save="old/model")
    shutil.copytree("old", "bad")
    data = bytearray(Path("bad/model.data-00000-of-00001").read_bytes())
    data[len(data) // 4] ^= 1
    Path("bad/model.data-00000-of-00001").write_bytes(data)
    hook = ConvertHook(min_rows=100)
    with pytest.raises(tf.errors.DataLossError, match="damaged where it holds 'v'"):
        run(simple, hook, "bad/model")
    with pytest.raises(tf.errors.OpError, match="is not 600 rows of 2 float32"):
        run(lambda: [lookup(embedding(shape=[600, 2]), [1])], hook, "old/model")
    with pytest.raises(tf.errors.NotFoundError, match="neither table 'w' nor the variable"):
        run(lambda: [lookup(embedding("w"), [1])], hook, "old/model")
    run(simple, hook, save="new/model")
    with pytest.raises(ValueError, match="as table 'v', but in this graph it is trained by Adam"):
        run(with_adam, hook, "new/model")


def test_no_cut_or_flipped_bit_of_a_checkpoint_gives_other_rows():
    """The Saver has the table alone, so that the engine is what reads the files."""

    def build():
        rows = tf.identity(lookup(embedding(partitioner=parts), tf.range(ROWS), "div"))
        return rows, tf.train.Saver()

    parts = tf.fixed_size_partitioner(2)
    with tf.Graph().as_default(), tf.Session() as session:
        rows, saver = build()
        session.run(tf.global_variables_initializer())
        expected = session.run(rows)
        saver.save(session, "old/model", write_meta_graph=False)
    rows, saver = build()
    ConvertHook(min_rows=100).begin()
    restore = saver.saver_def.restore_op_name, {saver.saver_def.filename_tensor_name: "old/model"}
    with tf.Session() as session:
        for path in Path("old").glob("model.*"):
            whole, refused = path.read_bytes(), 0
            places = range(0, len(whole), len(whole) // 100)
            for at in places:
                for rest in (b"", bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]):
                    path.write_bytes(whole[:at] + rest)
                    try:
                        session.run(*restore)
                    except tf.errors.OpError:
                        refused += 1
                    else:  # An index has padding.
                        assert (session.run(rows) == expected).all()
            assert refused > len(places)
            path.write_bytes(whole)
        session.run(*restore)
        assert (session.run(rows) == expected).all()


@pytest.mark.releases
def test_collision_free_drops_only_the_buckets_that_nothing_else_sees():
    def build():
        words = tf.constant([str(i) for i in range(200)])
        own, shared = (tf.strings.to_hash_bucket_fast(words + end, ROWS) for end in "ab")
        kept = lookup(embedding("small", [ROWS, 1], dtype=tf.float64), shared)
        rows = [lookup(embedding(name), ids) for name, ids in (("own", own), ("shared", shared))]
        return trained(loss_of(*rows, tf.cast(kept, tf.float32)))

    hook = ConvertHook(min_rows=100, collision_free=True)
    run(build, hook, save="new/model", steps=1)
    sizes = {name: table.size for name, table in open_checkpoint("new/model").tables.items()}
    assert sizes["own..keys"] == 200 and sizes["shared"] < 180
    assert "It keeps its buckets: 'embedding_lookup'" in str(hook.report)
    run(build, hook, "new/model", steps=1)
    with pytest.raises(ValueError, match="Pass collision_free=True"):
        run(build, ConvertHook(min_rows=100), "new/model")
    run(build, save="old/model", steps=1)
    with pytest.raises(ValueError, match="stored by bucket"):
        run(build, hook, "old/model")


def test_chosen_sizes_hold_every_row_in_half_of_the_ram(monkeypatch):
    monkeypatch.setattr(conversion, "ram_bytes", lambda: 2**31)
    demands = [conversion.Demand(rows, 8) for rows in (1000, 10**9, None)]
    small, big, free = conversion.choose_sizes(conversion.ConversionOptions(), demands)
    assert small == (1000, 1000, 0) and big[0] == 2**20 and sum(big[1:]) == 10**9
    assert free[1:] == (big[1], 0) and 2**29 < (big[1] + free[1]) * 8 * 4 * 3 < 2**30
    no_host = conversion.ConversionOptions(host_vocabulary_size=0)
    assert conversion.choose_sizes(no_host, [conversion.Demand(10**7, 8)]) == [(10**7, 0, 0)]
