"""16-bit rows and row-wise slots, with the cache on a device."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec import emulator
from mx_rec.backends import ascend
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph import GraphModifierHook
from mx_rec.optimizers import AccumulatingOptimizer, for_tables, gradient_descent
from mx_rec.util.initialize import init
from tests.backends.programs import ancestors, lacking_on_gpu
from tests.backends.test_staged import BATCHES, KEYS, Job, on
from tests.support.accelerator import with_second_cpu
from tests.support.models import Model, make_table, started_session
from tests.support.reference import OPTIMIZERS

STEPS = BATCHES[:8]
COPIES = {"GatherV2", "ScatterUpdate", "ConcatV2", "SplitV", "Reshape", "Identity", "RefIdentity"}


def bits(values):
    return np.asarray(values, np.float32).view(np.uint32)


def set_by_updates(dtype, targets, config=None, skips=False):
    """The rows after each of `targets` is added to rows of zeros, exactly, and then rounded."""
    with tf.Graph().as_default():
        table = make_table(
            dim=targets[0].shape[1], value_dtype=dtype, emb_initializer=tf.zeros_initializer()
        )
        ids, added = tf.placeholder(tf.int64, [len(targets[0])]), tf.placeholder(tf.float32)
        optimizer = gradient_descent.create_hash_optimizer(1.0)
        optimizer.skip_non_finite = skips
        step = optimizer.minimize(-tf.reduce_sum(sparse_lookup(table, ids) * added))
        read, rows = sparse_lookup(table, ids, is_train=False), []
        with started_session(config) as session:
            for target in targets:
                feeds = {ids: np.arange(len(target)) * -(2**40) + 5, added: target}
                session.run(step, feeds)
                rows.append(session.run(read, feeds))
        return rows


@pytest.mark.releases
@pytest.mark.parametrize("dtype, dim", [(tf.bfloat16, 33), (tf.float16, 34)])
def test_an_update_rounds_to_the_bits_of_the_cpu_backend(device, dtype, dim):
    random = np.random.RandomState(0)
    wanted = np.float32(random.randn(200, dim) * 2.0 ** random.randint(-30, 18, (200, dim)))
    edges = [np.inf, np.nan, 3.4e38, 65504, 65519, 65535, 2**-14, 2**-14 - 2**-38, 2**-25, 1e-37]
    wanted[:20] = np.float32([*edges, *np.negative(edges)])[:, None]
    init(backend="cpu")
    (expected,) = set_by_updates(dtype, [wanted])
    init(device=device)
    (rows,) = set_by_updates(dtype, [wanted], with_second_cpu())
    assert_array_equal(rows, expected)

    places, least = (7, -133) if dtype == tf.bfloat16 else (10, -24)
    held = np.abs(np.nan_to_num(wanted, nan=np.inf)) < 65504
    spacing = 2.0 ** np.maximum(np.frexp(wanted[held])[1] - 1 - places, least)
    errors = (rows[held] - np.float64(wanted[held])) / spacing
    assert np.all(rows[held] % spacing == 0) and np.abs(errors).max() < 1
    assert abs(errors.mean()) < 0.02 and np.abs(errors).max() > 0.9


@on("process", "acltdt")
def test_a_skipped_update_changes_neither_a_row_nor_the_next_rounding(transport):
    first, second = np.float32(np.random.RandomState(0).randn(2, 50, 3))
    init(backend="cpu")
    expected = set_by_updates(tf.float16, [first, second])
    init(**transport.settings(use_dynamic=False))
    config = transport.config(is_whole=False)
    rows = set_by_updates(tf.float16, [first, first * np.inf, second], config, skips=True)
    assert_array_equal(bits(rows), bits([expected[0], *expected]))


def made(optimizer):
    is_stock = optimizer == "stock"
    return for_tables(tf.train.AdagradOptimizer(0.1)) if is_stock else OPTIMIZERS[optimizer][0]()


def trained(transport, swap, is_dynamic, optimizer, stop=None, **table):
    """With `stop`, the steps from there on are made after a restore into a new session."""
    init(**transport.settings(swap=swap, use_dynamic=is_dynamic))
    config = transport.config(is_whole=swap == "staged")
    for batches in (STEPS[:stop], STEPS[stop:]) if stop else (STEPS,):
        with tf.Graph().as_default():
            job = Job(batches, made(optimizer), dim=5, **table)
            with job.open(config) as session:
                if tf.train.latest_checkpoint(".") and stop:
                    job.saver.restore(session, "./model")
                job.train(len(batches))
                rows = job.read()
                if stop:
                    job.saver.save(session, "./model")
    return job, rows


@on("process")
def test_staging_tiers_and_a_restart_change_no_bit(transport):
    _, rows = trained(transport, "staged", True, "rowwise_adagrad", 5, value_dtype=tf.float16)
    _, other = trained(
        transport, "in_step", False, "rowwise_adagrad", value_dtype=tf.float16, tier="ssd"
    )
    assert_array_equal(bits(rows), bits(other))


@pytest.mark.parametrize(
    "transport, is_dynamic, dtype, optimizer",
    [
        ("process_shm", False, tf.bfloat16, "sgd"),
        ("acltdt", False, tf.bfloat16, "stock"),
        ("card_shm", True, tf.float16, "rowwise_adam"),
    ],
    indirect=["transport"],
)
def test_staged_swaps_train_as_the_cpu_backend_does(
    transport, is_dynamic, dtype, optimizer, caplog
):
    job, rows = trained(transport, "staged", is_dynamic, optimizer, value_dtype=dtype)
    assert job.table.variable.shape[1] == 3
    is_declined = "table 'items' take [3, 5, 1] 32-bit words" in caplog.text
    assert is_declined == (optimizer == "rowwise_adam")

    init(backend="cpu")
    model = Model(make_table(dim=5, value_dtype=dtype), made(optimizer))
    with started_session() as session:
        model.train(session, STEPS)
        on_cpu = model.read(session, KEYS)
    # The two differ only where float32 rounding has tipped a value to its other neighbour.
    assert_allclose(rows, on_cpu, rtol=2**-7, atol=1e-3)
    assert np.mean(rows == on_cpu) > 0.995


@on("acltdt")
def test_several_steps_of_two_tables_are_one_launch_with_the_same_bits(transport):
    def run(steps, config=None):
        with tf.Graph().as_default():
            tables = [
                make_table(dtype.name, 3, "ddr", value_dtype=dtype)
                for dtype in (tf.bfloat16, tf.float16)
            ]
            dataset = tf.data.Dataset.from_tensor_slices(STEPS)
            ids = tf.data.make_initializable_iterator(dataset).get_next()
            # Its gradients are whole numbers, which add up exactly in any order.
            loss = sum(tf.reduce_sum(sparse_lookup(table, ids)) for table in tables)
            update = gradient_descent.create_hash_optimizer(0.003).minimize(loss)
            step = tf.group(update, name="IterationOp" if config else None)
            reads = [sparse_lookup(table, KEYS, is_train=False) for table in tables]
            with tf.train.SingularMonitoredSession([GraphModifierHook()], config=config) as session:
                with emulator.recording() as runs:
                    for _ in range(len(STEPS) // steps):
                        session.run(step)
                return runs, session.run(reads)

    init(**transport.settings(swap="staged"))
    runs, rows = run(4, transport.config(steps=4))
    assert [(each.launches, each.host_ops) for each in runs] == [(1, {})] * 2
    init(backend="cpu")
    assert_array_equal(bits(rows), bits(run(1)[1]))


@on("acltdt")
@pytest.mark.parametrize("accumulates", [False, True])
def test_a_card_counts_updates_as_a_cpu_does(transport, accumulates):
    """The host makes two that are in no order. A micro-batch before the last is none."""

    def run(config):
        with tf.Graph().as_default():
            table = make_table(dim=3, value_dtype=tf.bfloat16)
            (gradient,) = tf.gradients(sparse_lookup(table, KEYS), table.variable)
            sgd = gradient_descent.create_hash_optimizer(0.003)
            optimizers = [AccumulatingOptimizer(sgd, 2)] if accumulates else [sgd, sgd]
            steps = [each.apply_gradients([(gradient, table.variable)]) for each in optimizers]
            read = sparse_lookup(table, KEYS, is_train=False)
            with started_session(config) as session:
                for _ in range(4):
                    session.run(steps)
                return session.run(read)

    init(**transport.settings())
    rows = run(transport.config(is_whole=False))
    init(backend="cpu")
    assert_array_equal(bits(rows), bits(run(None)))


@pytest.mark.parametrize(
    "transport, swap",
    [("process", "in_step"), ("acltdt", "in_step"), ("acltdt", "staged")],
    indirect=["transport"],
)
def test_words_are_only_copied_and_cast_bit_for_bit(transport, swap):
    init(**transport.settings(swap=swap))
    optimizer = OPTIMIZERS["rowwise_adam"][0]()
    optimizer.skip_non_finite = True
    job = Job(optimizer=optimizer, dim=5, value_dtype=tf.bfloat16)
    used = ancestors(tf.group(job.train_op, job.rows))
    (rounded,) = [op for op in used if op.type == "Bitcast" and op.inputs[0].op.type == "Cast"]
    words = [job.table.variable.op.outputs[0], rounded.outputs[0]]
    users = set()
    while words:
        for op in set(words.pop().consumers()) - users:
            users.add(op)
            words += op.outputs if op.type in COPIES else []
    kinds = {op.type for op in users if op in used and not op.type.startswith("MxRec")}
    assert kinds - COPIES == {"Bitcast", "IdentityN"}  # The second is the hook for gradients.


def test_a_gpu_has_every_op_in_its_own_memory(device):
    init(device=device)
    for dtype in (tf.bfloat16, tf.float16):
        Model(make_table(dtype.name, 5, value_dtype=dtype), "rowwise_adam")
    placed = [op for op in tf.get_default_graph().get_operations() if device in op.device]
    assert not lacking_on_gpu(placed)
    # Any other op on int32 would bring a value for each weight to the host.
    of_values = {
        op.type
        for op in placed
        for t in op.inputs
        if t.dtype == tf.int32 and t.shape[1:] in ([3], [6])
    }
    assert of_values == {"Bitcast", "BitwiseAnd", "LeftShift", "Cast"}


@on("acltdt")
def test_a_precision_mode_that_could_round_words_is_refused(transport):
    def open_with(name, value):
        config = ascend.session_config()
        setting = config.graph_options.rewrite_options.custom_optimizers[0].parameter_map[name]
        setattr(setting, "s" if isinstance(value, bytes) else "i", value)
        with tf.Session(config=config) as session:
            GraphModifierHook().after_create_session(session, None)

    init(**transport.settings())
    Model(make_table("plain"), "sgd")
    open_with("precision_mode", b"force_fp16")
    Model(make_table(value_dtype=tf.float16), "sgd")
    open_with("precision_mode", b"allow_fp32_to_fp16")
    for name, value in [
        ("precision_mode", b"force_fp16"),
        ("precision_mode", b"allow_mix_precision"),
        ("precision_mode_v2", b"mixed_bfloat16"),
        ("graph_run_mode", 0),
    ]:
        with pytest.raises(ValueError, match=f"Table 'items' keeps two .* with {name}="):
            open_with(name, value)
