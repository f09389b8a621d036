"""What runs where. CPU devices share memory, so results alone would not show a misplaced op."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.util.initialize import init
from tests.backends.programs import (
    STEPS,
    build_program,
    lacking_on_gpu,
    nodes_on,
    traced,
    two_device_session,
)
from tests.support.accelerator import with_second_cpu
from tests.support.models import Model, initialized_session, loss_of, make_table, zipf_batches
from tests.support.reference import OPTIMIZERS, ReferenceTable

NUMBERS = {tf.float32, tf.int32, tf.int64, tf.bool}


def _started(program):
    session = initialized_session(with_second_cpu())
    session.run(program.initializer)
    return session


def _results():
    with tf.Graph().as_default():
        program = build_program()
        with _started(program) as session:
            losses = [session.run(program.step)[0] for _ in range(STEPS)]
            reads, evict, _ = program.upkeep
            return losses, session.run(evict), session.run(reads)


def test_same_numbers_as_the_cpu_backend(shapes):
    losses, evicted, rows = _results()
    init(backend="cpu")
    expected_losses, expected_evicted, expected_rows = _results()
    assert_allclose(losses, expected_losses, rtol=1e-5)
    assert_allclose(rows, expected_rows, atol=1e-5)
    assert evicted == expected_evicted > 0


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_rule_follows_its_formula(shapes, optimizer):
    model = Model(make_table(tier="ssd"), optimizer, send_count=32)
    reference, batches = ReferenceTable(model.table, optimizer), zipf_batches()
    with two_device_session() as session:
        assert_allclose(model.train(session, batches), list(map(reference.train, batches)), 1e-4)
        assert_allclose(model.read(session), reference.read(range(300)), atol=1e-4)
    assert model.table.stats()["ssd_hits"] > 0


def test_the_device_runs_stock_ops_and_only_numbers_cross(shapes, device):
    program = build_program()
    with _started(program) as session:
        runs = [traced(session, fetches) for fetches in (program.step, program.upkeep)]
        runs.append(traced(session, [table.variable.initializer for table in program.tables]))
    for run in runs:
        card, host = nodes_on(run, device), nodes_on(run, "CPU:0")
        assert program.fields <= {node.name for node in card}
        assert not [node.op for node in card if node.op.startswith(("MxRec", "Mutex"))]
        sends = [node for node in card + host if node.op in ("_Send", "_HostSend")]
        assert {tf.as_dtype(node.attr["T"].type) for node in sends} <= NUMBERS
    for field in program.fields:
        for consumer in tf.get_default_graph().get_operation_by_name(field).outputs[0].consumers():
            assert consumer.device.endswith(device), consumer.name


def test_a_gpu_has_a_kernel_for_every_op_on_the_device(shapes, device):
    build_program()
    placed = [op for op in tf.get_default_graph().get_operations() if device in op.device]
    assert len(placed) > 100
    assert not lacking_on_gpu(placed)


@pytest.mark.releases
def test_rows_cross_in_one_transfer_each_way(shapes, device):
    model = Model(make_table(tier="ddr"), "adam", send_count=32)
    with two_device_session() as session:
        run = traced(session, model.rows.op, {model.ids: zipf_batches()[0]})
    for side in ("CPU:0", device):
        nodes = nodes_on(run, side)
        # Constants are sent to carry control edges.
        constants = {node.name for node in nodes if node.op == "Const"}
        sends = [node for node in nodes if node.op == "_Send" and node.input[0] not in constants]
        assert [tf.as_dtype(node.attr["T"].type) for node in sends].count(tf.float32) == 1


def test_a_read_inside_control_flow_leaves_the_cache_on_the_device(shapes, control_flow):
    model = Model(make_table(device_vocabulary_size=777))

    def read(i):
        return tf.reduce_sum(sparse_lookup(model.table, i + 1, is_train=False))

    if control_flow == "function" and tf.VERSION.startswith("1."):
        with pytest.raises(RuntimeError, match="cannot read it"):
            tf.while_loop(lambda i: read(i) < 3, lambda i: i + 1, [0])
        return
    _, total = tf.while_loop(lambda i, _: i < 3, lambda i, t: (i + 1, t + read(i)), [0, 0.0])
    total += tf.cond(total < 1e9, lambda: read(tf.size(total) + 2), lambda: 0.0)
    with two_device_session() as session:
        model.train(session, [np.arange(5)])
        assert_allclose(session.run(total), model.read(session, [1, 2, 3, 4]).sum(), 1e-5)
        run = traced(session, total)
    lengths = [shape[0] for shape in _shapes_on_device(run, "CPU:0").values() if shape]
    assert 0 < max(lengths) < 777


def _shapes_on_device(run, device):
    (stats,) = [each for each in run.step_stats.dev_stats if each.device.endswith(device)]
    return {
        (node.node_name, output.slot): [dim.size for dim in output.tensor_description.shape.dim]
        for node in stats.node_stats
        for output in node.output
    }


def test_only_static_shapes_are_the_same_in_every_step(shapes, device):
    program, seen = build_program(), {}
    with _started(program) as session:
        for fetches in [program.step, program.upkeep] * STEPS:
            for tensor, shape in _shapes_on_device(traced(session, fetches), device).items():
                seen.setdefault(tensor, set()).add(tuple(shape))
    varying = [tensor for tensor, found in seen.items() if len(found) > 1]
    assert len(seen) > 100
    if shapes == "static":
        assert not varying
    else:
        assert len(varying) > 50


def test_a_compiler_can_infer_every_static_shape(device):
    init(device=device, use_dynamic=False)
    table, ids = make_table(tier="ddr"), tf.placeholder(tf.int64, [8, 4])
    step = OPTIMIZERS["adam"][0]().minimize(loss_of(sparse_lookup(table, ids, send_count=20)))
    read = sparse_lookup(table, ids, is_train=False)
    two_device_session().close()
    graph_def = tf.get_default_graph().as_graph_def()
    wanted = [step.name, read.op.name, table.checkpoint.synced.name]
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(tf.graph_util.extract_sub_graph(graph_def, wanted), name="")
    tensors = [t for op in imported.get_operations() if device in op.device for t in op.outputs]
    assert len(tensors) > 50
    assert not [tensor.name for tensor in tensors if not tensor.shape.is_fully_defined()]


def test_an_overflow_says_the_size_needed_and_changes_nothing(device):
    init(device=device, use_dynamic=False)
    model = Model(send_count=5)
    ids = tf.placeholder(tf.int64, [None])
    read = sparse_lookup(model.table, ids, send_count=3, is_train=False)
    with two_device_session() as session:
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"room for 5.*at least 6"):
            model.train(session, [np.arange(6)])
        assert model.table.size() == 0
        model.train(session, [np.arange(50) % 5])
        assert model.table.size() == 5
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"room for 3.*at least 4"):
            session.run(read, {ids: np.arange(4)})


def test_with_no_size_known_keys_are_padded_to_a_power_of_two(device, caplog):
    init(device=device, use_dynamic=False)
    model = Model()
    (gradient,) = tf.gradients(model.loss, model.table.variable)
    with two_device_session() as session:
        for keys, length in [(0, 1), (5, 8), (8, 8), (9, 16)]:
            slices = session.run(gradient, {model.ids: np.arange(keys)})
            assert len(slices.indices) == length
            assert set(slices.indices[keys:]) <= {1000} and not slices.values[keys:].any()
    assert caplog.text.count("Give it a send_count") == 1


@pytest.mark.parametrize("send_count", [None, 3])
def test_several_static_reads_of_one_table_share_their_room(device, send_count):
    init(device=device, use_dynamic=False)
    model, ids = Model(), tf.placeholder(tf.int64, [2])
    reads = [sparse_lookup(model.table, ids + n, send_count, is_train=False) for n in (0, 2, 4)]
    with two_device_session() as session:
        model.train(session, [np.arange(5)])
        rows = np.concatenate(session.run(reads, {ids: [0, 1]}))
        assert rows[:5].all() and np.array_equal(rows, model.read(session, range(6)))
