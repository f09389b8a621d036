"""The partitioner's rules. With the default list, the clusters here are those of Huawei's own pass."""

import json

import numpy as np
import pytest

from mx_rec import emulator
from mx_rec.compat import devices, tf
from tests.emulator.support import after, host, recorded, ref_variable, session, turn, via_host

INVALID = tf.errors.InvalidArgumentError


def clusters(run):
    return sorted(sorted(cluster) for cluster in run.clusters)


def fed(name="x", dtype=tf.float32):
    return tf.placeholder(dtype, name=name)


def chain(tensor, *names):
    for name in names:
        tensor = tf.square(tensor, name=name)
    return tensor


def use_list(monkeypatch, path):
    monkeypatch.setenv("MXREC_EMULATE_OPS", str(path))
    emulator.uninstall()
    try:
        emulator.install()
    finally:
        monkeypatch.delenv("MXREC_EMULATE_OPS")


def test_marked_ops_python_and_strings_stay_on_the_host():
    x = fed()
    doubled = tf.py_func(lambda value: value + value, [via_host(chain(x, "a"))], tf.float32)
    text = tf.identity(tf.as_string(chain(doubled, "b")))
    with session() as card:
        value, run = recorded(card, text, {x: 1.0})
    assert float(value) == 4
    assert clusters(run) == [["a"], ["b"]]


@pytest.mark.parametrize("mixed, expected", [(True, [["a"]]), (False, [["a", "gray"]])])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_canns_list_decides_and_mixed_mode_drops_gray_ops(
    monkeypatch, tmp_path, mixed, expected, encoding
):
    listed = {"Square": {"isGray": False, "isHeavy": False}, "Abs": {"isGray": True}}
    (tmp_path / "ops.json").write_text(json.dumps(listed), encoding)
    use_list(monkeypatch, tmp_path / "ops.json")
    x = fed()
    with session(mix_compile_mode=mixed) as card:
        _, run = recorded(card, tf.sqrt(tf.abs(chain(x, "a"), name="gray")), {x: 1.0})
    assert clusters(run) == expected


@pytest.mark.parametrize(
    "text", [None, "", "{", "[]", "{}", '{"Abs": 1}', '{"Abs": {"isGray": 1}}']
)
def test_a_bad_list_is_named(monkeypatch, tmp_path, text):
    if text is not None:
        (tmp_path / "ops.json").write_text(text)
    with pytest.raises(ValueError, match=r"ops\.json.*npu_supported_ops\.json"):
        use_list(monkeypatch, tmp_path / "ops.json")
    assert not emulator.is_installed()


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_run_that_starts_an_iterator_writes_the_hosts_variable(use_resource):
    flag = tf.Variable(1, use_resource=use_resource)
    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(3))
    with session() as card:
        card.run(flag.initializer)
        written, run = recorded(card, [tf.assign(flag, 2), iterator.initializer])
        assert (written[0], run.clusters) == (2, ())
        assert card.run(flag + 0) == 1


def test_a_host_op_takes_what_shares_its_ref_and_a_read_by_value_ties_nothing():
    variable = ref_variable([1.0, 2.0])
    with host():
        gathered = tf.gather(variable._ref(), 1)
        written = tf.assign(variable, [3.0, 4.0])
    with session() as card:
        card.run(variable.initializer)
        value, run = recorded(card, gathered)
        assert (value, clusters(run), run.bytes_to_host) == (2.0, [["v"]], 8)
        assert recorded(card, written)[1].clusters == ()
        assert card.run(gathered) == 2.0


@pytest.mark.releases
def test_one_host_op_keeps_its_loop_and_the_enclosing_loop_on_the_host(control_flow):
    def loop(body, start, name):
        return tf.while_loop(
            lambda i: i < 100.0, body, [start], name=name, return_same_structure=False
        )

    def outer(i):
        return loop(lambda j: 1 - via_host(j), i, "inner") + 1

    x = fed()
    result = loop(lambda i: i * 2, loop(outer, x, "outer") - 100, "plain")
    with session() as card:
        value, run = recorded(card, result, {x: 98.0})
    assert value == 128
    on_card = {
        name.split("/")[0] for name, op in run.card_ops.items() if op not in ("Const", "Identity")
    }
    assert on_card == {"sub", "plain"}
    kinds = {op.replace("Stateless", "") for op in run.card_ops.values()}
    assert ("While" if control_flow == "function" else "LoopCond") in kinds


def test_a_loop_on_the_card_inside_a_loop_on_the_host():
    def outer(i):
        inner = tf.while_loop(lambda j: j < 10.0, lambda j: j * 2, [i], name="inner")
        return 1 - via_host(inner)

    was_function_style = tf.control_flow_v2_enabled()
    tf.disable_control_flow_v2()
    x = fed()
    result = tf.while_loop(lambda i: i < 20.0, outer, [x])
    if was_function_style:
        tf.enable_control_flow_v2()
    with session() as card:
        value, run = recorded(card, result, {x: 3.0})
    assert value == 20
    assert {name.split("/")[1] for name in run.card_ops} == {"inner"}


def test_an_edge_is_not_contracted_around_a_host_op_and_independent_clusters_merge():
    x, y = fed("x"), fed("y")
    a = chain(x, "a")
    result = [tf.multiply(a, via_host(a), name="b"), chain(y, "c")]
    with session() as card:
        values, run = recorded(card, result, {x: 2.0, y: 3.0})
    assert values == [-16, 9]
    assert clusters(run) == [["a", "c"], ["b"]]


def test_a_cluster_starts_only_when_all_its_inputs_exist():
    counter = ref_variable(0)
    late = tf.FIFOQueue(1, tf.float32).dequeue()
    with session() as card:
        card.run(counter.initializer)
        with pytest.raises(tf.errors.DeadlineExceededError):
            fetches = [tf.assign_add(counter, 1), chain(late, "a")]
            card.run(fetches, options=tf.RunOptions(timeout_in_ms=100))
        assert card.run(counter) == 0


def test_without_mixed_mode_the_largest_cluster_survives_with_those_independent_of_it():
    x, y = fed("x"), fed("y")
    result = [chain(via_host(chain(x, "a")), "b", "c"), chain(y, "d")]
    with session(mix_compile_mode=False) as card:
        _, run = recorded(card, result, {x: 1.0, y: 1.0})
    assert clusters(run) == [["b", "c", "d"]]
    assert run.host_ops["a"] == "Square"


def test_a_lone_identity_or_no_op_is_not_worth_a_launch():
    x = fed()
    with session() as card:
        assert recorded(card, [tf.identity(x), tf.no_op()], {x: 1.0})[1].launches == 0


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_host_op_may_take_a_variable_only_if_all_are_on_the_host(use_resource):
    variable, x = tf.Variable(1.0, use_resource=use_resource), fed()
    with host():
        written = variable.assign(chain(x, "a"), name="write", read_value=False)
    fetches = [written, chain(x, "b")]
    with session() as card:
        with pytest.raises(INVALID, match=r"Variables\) output: write is not in white list"):
            card.run(fetches, {x: 2.0})
    with session(variable_placement=b"Host") as card:
        card.run(fetches, {x: 2.0})
        value, run = recorded(card, chain(variable, "c"))
    assert (value, run.launches, run.bytes_to_card) == (16, 1, 4)


def swap_and_read(read):
    """Row 0 is read, written through the host, and read again; each in a cluster of its own."""
    cache, rows = ref_variable(np.ones(100, np.float32)), fed("rows", tf.int32)
    first = tf.gather(cache._ref(), rows)
    with tf.control_dependencies([via_host(first)]), host():
        later = tf.identity(rows)
    written = tf.scatter_update(cache, later, [5.0]).op
    return cache, rows, written, read(cache._ref(), later, written)


def gather_by_value(ref, rows, before):
    return tf.gather(ref, after(before, rows))


def gather_by_ref(ref, rows, before):
    rows = after(before, rows)
    with tf.control_dependencies([rows]):
        return tf.gather(tf.raw_ops.RefIdentity(input=ref), rows)


@pytest.mark.parametrize("read, value, copied", [(gather_by_value, 1, 408), (gather_by_ref, 5, 8)])
def test_a_reader_by_value_in_another_cluster_gets_a_whole_stale_copy(read, value, copied):
    cache, rows, _, result = swap_and_read(read)
    with session() as card:
        for _ in range(200):  # The copy must never race with the write.
            card.run(cache.initializer)
            found, run = recorded(card, result, {rows: [0]})
            assert (found, run.launches, run.bytes_to_host) == ([value], 3, copied)


def test_two_clusters_cannot_read_one_variable_by_value():
    cache, rows, _, second = swap_and_read(gather_by_value)
    with session() as card:
        card.run(cache.initializer)
        with pytest.raises(INVALID, match="Node 'v_dummyIdentity' is not unique"):
            card.run(gather_by_value(cache._ref(), rows, second), {rows: [0]})


def test_a_ref_cannot_pass_from_one_cluster_to_another():
    variable = ref_variable(1.0)
    first = tf.assign(variable, 2.0, name="first")
    second = tf.assign(first, via_host(first), name="second")
    with session() as card, pytest.raises(
        INVALID, match="as results: tensor first:0, dst is second"
    ):
        card.run(second)


def test_two_turns_of_one_mutex_deadlock_unless_they_are_ordered():
    x = fed()
    first = turn("m", x)
    with session() as card:
        assert recorded(card, turn("m", x, [first]), {x: 1.0})[1].launches == 2
        assert recorded(card, [first, turn("other", x)], {x: 1.0})[1].launches == 1
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"(?s)deadlock.*mutex 'm'"):
            card.run([first, turn("m", x)], {x: 1.0})


def merged(*tensors):
    return tf.raw_ops.Merge(inputs=tensors, name="merge")[0]


@pytest.mark.releases
def test_a_cond_on_the_card_or_around_a_cluster_skips_its_branch(control_flow):
    x, condition = fed(), fed("condition", tf.bool)
    whole = tf.cond(condition, lambda: x * 3, lambda: x)
    with host():
        skipped, taken = tf.raw_ops.Switch(data=x, pred=condition)
    squared = chain(taken, "a")
    with host():
        around = merged(skipped, squared)
    with session() as card:
        found = [
            recorded(card, result, {x: 2.0, condition: is_taken})
            for result in (whole, around)
            for is_taken in (True, False)
        ]
    assert [(value, run.launches) for value, run in found] == [(6, 1), (2, 1), (4, 1), (2, 0)]


def test_a_dead_tensor_can_neither_enter_nor_leave_a_cluster_with_other_work():
    x, condition = fed(), fed("condition", tf.bool)
    with host():
        entering = tf.raw_ops.Switch(data=x, pred=condition)
    leaving = tf.raw_ops.Switch(data=x, pred=condition)
    with host():
        on_host = merged(*leaving)
    with session() as card:
        with pytest.raises(INVALID, match="The dead tensor Switch:0 enters GeOp_0"):
            card.run(merged(*entering), {x: 1.0, condition: True})
        with pytest.raises(INVALID, match="The dead tensor Switch_1:0 would leave GeOp_0"):
            card.run(on_host, {x: 1.0, condition: True})


def test_ops_that_stand_for_one_of_the_cards_run_there_or_fail():
    x = fed()
    with devices.flagged("_mx_rec_card_op", lambda op: False):
        collective = tf.py_func(lambda value: value, [chain(x, "a")], tf.float32, name="all_to_all")
    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(3))
    with session() as card:
        assert clusters(recorded(card, collective, {x: 1.0})[1]) == [["a", "all_to_all"]]
        with pytest.raises(INVALID, match="'all_to_all' works only on the card"):
            card.run([collective, iterator.initializer], {x: 1.0})
