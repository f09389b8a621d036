"""A step's end of the channels, on each transport, with the test in the planner's place."""

import concurrent.futures
import contextlib
import ctypes
import itertools
import struct

import numpy as np
import pytest

import mxrec_pybind
from mx_rec import backends, emulator
from mx_rec.backends import ascend, channels, npu, shared_memory
from mx_rec.compat import tf
from mx_rec.config.settings import Settings
from mx_rec.config.table import RecordLayout, TableConfig
from mx_rec.emulator import channel_ops as emulated
from mx_rec.native import engine
from mx_rec.util.ops import import_host_pipeline_ops
from mx_rec.util.tf_version_adapter import npu_ops
from tests.support import card
from tests.support.accelerator import with_second_cpu

NUMBER = tf.TensorSpec([1], tf.int64)
WAIT = 60
SCOPES = itertools.count(10**9)


def backend_of(**settings):
    return backends.choose(Settings(**settings), False, lambda: 0)


class Ends:
    """Both ends of one prefix's channels."""

    def __init__(self, stack, name, shared, timeout_s):
        if name == "acltdt":
            stack.enter_context(card.emulated_card())
            self.backend, config = backend_of(backend="ascend"), ascend.session_config()
        else:
            self.backend, config = backend_of(device="CPU:1"), with_second_cpu()
        self.stack, self.scope = stack, next(SCOPES)
        self.transport = channels.choose(self.backend, shared)
        assert self.transport == (name, shared)
        planner = tf.constant(self.scope, tf.int64)
        self.step = self.transport.channels(self.backend, f"p{self.scope}", planner, 0, timeout_s)
        self.session = stack.enter_context(tf.Session(config=config))

    def open(self, channel, to_device, **options):
        name, transport = f"p{self.scope}_{channel}", self.transport.name
        end = engine.Channel(name, transport, to_device, scope=self.scope, **options)
        self.stack.callback(end.close)
        return end

    def fields(self, start):
        with self.backend.device_scope():
            fields = [tf.Variable(part, use_resource=False) for part in np.split(start, 2, 1)]
        self.session.run([field.initializer for field in fields])
        return fields


@pytest.fixture
def ends(monkeypatch):
    def make(name, shared=False, timeout_s=WAIT):
        monkeypatch.setenv(emulated.TIMEOUT_VARIABLE, str(timeout_s))
        return Ends(stack, name, shared, timeout_s)

    misuses = ctypes.CDLL(str(emulated.LIBRARY)).emulatedMisuses
    before = misuses()
    with contextlib.ExitStack() as stack:
        yield make
    engine.use_acl([])
    assert misuses() == before


on_each_transport = pytest.mark.parametrize("name", ["process", "acltdt"])


@pytest.mark.releases
@on_each_transport
def test_messages_of_any_type_and_shape_go_both_ways(ends, name):
    both = ends(name)
    down, up = both.open("down", True), both.open("up", False)
    first = [np.array([True, False, True]), np.int64(-(2**40)), np.float16([[1.5, 2]])]
    second = [np.zeros(0, bool), np.int64(7), np.ones([3, 2], np.float16)]
    specs = [tf.TensorSpec([None], tf.bool), tf.TensorSpec([], tf.int64)]
    got = both.step.get("down", [*specs, tf.TensorSpec([None, 2], tf.float16)])
    echo = both.step.put("up", got)
    assert down.send(first, 0) and down.send(second, 0) and not down.send(first, 0.01)
    for sent in (first, second):
        both.session.run(echo)
        for value, wanted in zip(up.receive(WAIT), sent):
            assert (value.dtype, value.shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_array_equal(value, wanted)
    assert up.receive(0.01) is None


@on_each_transport
def test_a_call_gets_the_reply_to_its_request(ends, name):
    both = ends(name)
    requests, replies = both.open("request", False), both.open("go", True)
    (reply,) = both.step.call([tf.constant([20], tf.int64)], "go", [NUMBER])
    if name == "process":
        replies.send([np.int64([-1])], 0)  # Left by a run that was cancelled.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        served = pool.submit(lambda: replies.send([requests.receive(WAIT)[0] + 1], WAIT))
        assert both.session.run(reply).tolist() == [21] and served.result()


@on_each_transport
def test_a_read_that_cannot_succeed_says_why(ends, name):
    both = ends(name, timeout_s=0.05)
    read = both.step.get("down", [NUMBER])
    with pytest.raises(tf.errors.OpError, match=r"is not open|has not created it"):
        both.session.run(read)
    down = both.open("down", True)
    with pytest.raises(tf.errors.DeadlineExceededError, match=r"waited 0\.05 s .* '\w+_down'"):
        both.session.run(read)
    for message, text in [([np.int64([1, 2])], r"int64 \[2\]"), ([[1], [2]], "has 2 tensors")]:
        down.send(message, 0)
        with pytest.raises(tf.errors.InvalidArgumentError, match=text):
            both.session.run(read)
    down.send_error(8, "The tier is full.", 0)
    with pytest.raises(
        tf.errors.OpError, match="tier is full" if name == "process" else "abnormal"
    ):
        both.session.run(read)
    down.send_end(0)
    with pytest.raises(tf.errors.OutOfRangeError):
        both.session.run(read)
    with pytest.raises(engine.EngineError, match="is in use"):
        both.open("down", True)


@pytest.mark.releases
@on_each_transport
@pytest.mark.parametrize("shared", [False, True])
def test_a_swap_sends_victims_and_then_writes_records(ends, name, shared):
    both, random = ends(name, shared), np.random.RandomState(0)
    wanted = random.rand(9, 6).astype(np.float32)
    fields = both.fields(wanted)
    in_rows, out_rows = tf.placeholder(tf.int32, [None]), tf.placeholder(tf.int32, [None])

    def swapped(in_rows, out_rows):
        with both.backend.device_scope():
            done = both.step.swap(0, fields, in_rows, out_rows)
            return tf.concat([tf.gather(field, tf.range(8)) for field in done], 1)

    swaps = {"both": swapped(in_rows, out_rows)}
    swaps.update({"in": swapped(in_rows, None), "out": swapped(None, out_rows)})
    h2d = both.open("0_h2d", True, shared_memory=shared)
    d2h = both.open("0_d2h", False, shared_memory=shared)
    # More one-way swaps than an idle queue has room for.
    for way in ["both", "in", "out"] * 4 + ["in", "out"] * (55 if shared else 0):
        going_in, going_out = (random.permutation(8)[: random.randint(6)] for _ in range(2))
        records, victims = random.rand(len(going_in), 6).astype(np.float32), wanted[going_out]
        if way != "out":
            assert h2d.send([records], 0)
            wanted[going_in] = records
        with emulator.recording() as runs:
            cache = both.session.run(swaps[way], {in_rows: going_in, out_rows: going_out})
        np.testing.assert_array_equal(cache, wanted[:8])
        if way != "in":
            np.testing.assert_array_equal(d2h.receive(0)[0], victims)
        assert (h2d.size(), d2h.size()) == (0, 0)
        assert name == "process" or runs[0].launches == 1


def test_the_card_outfeeds_to_a_host_op(ends):
    both = ends("acltdt")
    enqueue = npu_ops.outfeed_enqueue_op("losses", [tf.constant([1.5, 2.5]) * 2])
    (dequeued,) = npu_ops.outfeed_dequeue_op("losses", [tf.float32], [[2]])
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        received = pool.submit(both.session.run, dequeued)
        both.session.run(enqueue)
        assert received.result().tolist() == [3, 5]
    with pytest.raises(TypeError, match="no tensor of string"):
        npu_ops.outfeed_enqueue_op("losses", [tf.constant("text")])
    with pytest.raises(ValueError, match="127 bytes"):
        npu_ops.gen_npu_ops.get_next([tf.float32], [[2]], "é" * 64)


def swap_by_hand(tables, queues, in_rows, out_rows):
    six = [*tables, *tables[:1] * (6 - len(tables))]
    return import_host_pipeline_ops().rma_swap_multi_tables(
        in_rows, out_rows, *six, len(tables), *map(str, queues)
    )


def test_a_queue_has_the_layout_that_huaweis_kernel_reads():
    down, up = (mxrec_pybind.get_shm_mem(f"layout_{way}_0", 0, 60) for way in ("h2d", "d2h"))
    assert down == mxrec_pybind.get_shm_mem(name="layout_h2d_0", rankId=0, capacity=60)

    def read(address, layout):
        return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))

    def write(address, layout, *values):
        ctypes.memmove(address, struct.pack(layout, *values), struct.calcsize(layout))

    assert read(down, "9Q") == (50, 20 * 2**30 - 128, 0, 0, 128, 128, 0, 0, 128)
    write(down + 128, "2Q2i2q2Q4f", 72, 1, 0, 2, 1, 4, 16, 16, 10, 11, 12, 13)
    write(down + 40, "Q", 200)
    write(down + 16, "Q", 1)
    starts = np.float32([[1, 2], [3, 4]]), np.float32([[5, 6], [7, 8]])
    tables = [tf.Variable(start, use_resource=False) for start in starts]
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for rows, queues, text in [([2], (down, up), "has row 2"), ([1], (8, up), "No queue")]:
            with pytest.raises(tf.errors.InvalidArgumentError, match=text):
                session.run(swap_by_hand(tables, queues, rows, [1]))
        assert session.run(swap_by_hand(tables, (down, up), [1], [1])).tolist() == [0] * 48
        assert np.hstack(session.run(tables)).tolist() == [[1, 2, 5, 6], [10, 11, 12, 13]]
    assert read(down + 16, "5Q") == (1, 1, 200, 200, 0)
    assert read(up + 16, "5Q") == (1, 0, 128, 200, 0)
    assert read(up + 128, "2Q2i2q2Q4f") == (72, 1, 0, 2, 1, 4, 16, 16, 3, 4, 7, 8)
    # A mapping with no name cannot outlive its process.
    with open("/proc/self/maps") as maps:
        (line,) = [line for line in maps if line.startswith(f"{down:x}-")]
    assert "rw-s" in line and "/dev/shm" not in line
    with pytest.raises(TypeError, match="use_resource=False"):
        swap_by_hand([tf.Variable(starts[0], use_resource=True)], (down, up), [1], [1])


def test_shared_memory_is_declined_with_a_reason(ends, monkeypatch, tmp_path):
    on_card = ends("acltdt").backend
    reason = channels.obstacle_to_shared_memory
    assert "no kernel for a GPU" in reason(backend_of(device="GPU:0"))
    layout = RecordLayout.of(4)
    for index in range(5):
        layout = layout.with_slot(f"slot_{index}", 0.0)
    six, seven = (
        TableConfig("items", id=1, layout=each, cache_rows=4)
        for each in (layout, layout.with_slot("last", 0.0))
    )
    assert "'items' has 7 fields" in reason(on_card, [six, seven])
    assert reason(on_card, [six]) is None
    assert channels.choose(on_card, True, [seven]) == ("acltdt", False)
    monkeypatch.setenv("MXREC_EMULATE_CHIP", "Ascend310P3")
    assert "chip is Ascend310P3" in reason(on_card)
    monkeypatch.delenv("MXREC_EMULATE_CHIP")
    monkeypatch.setattr(shared_memory, "is_real_card", lambda: True)
    monkeypatch.setenv("ASCEND_OPP_PATH", str(tmp_path))
    assert "is not installed" in reason(on_card)
    kernel = "vendors/pcie_through/op_impl/ai_core/tbe/kernel/ascend910b/rma_swap_multi_tables"
    (tmp_path / kernel).mkdir(parents=True)
    assert reason(on_card) is None


@pytest.mark.releases
def test_a_real_card_gets_huaweis_op(monkeypatch, tmp_path):
    (tmp_path / "op_impl/ai_core/tbe/kernel/ascend910b/rma_swap_multi_tables").mkdir(parents=True)
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", str(tmp_path))
    monkeypatch.setattr(npu, "installed", lambda: "npu_bridge")
    monkeypatch.setenv("MXREC_EMULATE", "0")
    tables = [tf.Variable(tf.zeros([2, 2]), use_resource=False) for _ in range(2)]
    first, second = (swap_by_hand(tables, (4096, 8192), [1], [0]) for _ in range(2))
    assert first.op.type == second.op.type == "RmaSwapMultiTables"
    attributes = [first.op.get_attr(name) for name in ("table_num", "shm_swap_in", "shm_swap_out")]
    assert attributes == [2, b"4096", b"8192"] and len(first.op.inputs) == 8
    with tf.Session() as session, pytest.raises(tf.errors.OpError, match="left on the host"):
        session.run(tf.global_variables_initializer())
        session.run(first)


def test_a_missing_cann_is_named():
    engine.use_acl([])
    with pytest.raises(engine.EngineError, match=r"Cannot find CANN's aclInit.*set_env\.sh"):
        engine.Channel("nowhere", "acltdt", True)
