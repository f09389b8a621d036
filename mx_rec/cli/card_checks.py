"""What staged swaps assume of an Ascend card, one check each. docs/channels.md lists them."""

from __future__ import annotations

import time
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from mx_rec import mode
from mx_rec.backends import channels, npu, packing
from mx_rec.backends.base import Backend
from mx_rec.cli.card_probe import CheckFailedError, Probe, StuckError
from mx_rec.cli.checkup import Checkup, Finding
from mx_rec.compat import tf
from mx_rec.config.table import Field
from mx_rec.native import engine

MESSAGE_MIB = (1, 16, 128)
_NUMBER = tf.TensorSpec([1], tf.int64)
_REPEATED_INIT = 100002
# A word whose upper half is zero looks like a tiny float32, which a card might flush.
_HALVES = [[1, 0, 0x3C01, 0], [0x8001, 0x8000, 0x7BFF, 0xFBFF], [0, 1, 0x3FF, 0x1234]]
_FAILURES = (CheckFailedError, tf.errors.OpError, RuntimeError, ValueError, ImportError, EOFError)
_IN_STEP = "Pass init(swap='in_step')."


class Check(NamedTuple):
    topic: str
    run: Callable[[Probe], str]  # Gives what it found, or raises.
    remedy: str = _IN_STEP


def findings(backend: Backend, wait_s: float) -> Iterator[Finding]:
    """It stops at a check after which the others could say nothing."""
    for check in CHECKS:
        probe = None
        try:
            with tf.Graph().as_default():
                probe = Probe(backend, wait_s)
                found = Finding(check.topic, True, check.run(probe))
        except _FAILURES as error:
            cause = _first_line(error).rstrip(".")
            is_last = isinstance(error, StuckError) or check in CHECKS[:_FUNDAMENTAL]
            rest = " The other checks of channels need this one." if is_last else ""
            yield Finding(check.topic, False, f"{cause}. {check.remedy}{rest}")
            if is_last:
                return
        else:
            yield found
        finally:
            if probe is not None:
                probe.close()


def _first_line(error: Exception) -> str:
    """TensorFlow puts a stack before a message, and the node's name after it."""
    lines = [line for line in str(getattr(error, "message", error)).splitlines() if line.strip()]
    own = [line for line in lines if not line[0].isspace() and not line.startswith(_PREAMBLES)]
    return (own or lines or [type(error).__name__])[0]


_PREAMBLES = ("Graph execution error", "Detected at node", "Node: ")


def _expect(what: str, got: Any, wanted: Any) -> None:
    if not np.array_equal(got, wanted):
        shown = (np.array2string(np.asarray(each), threshold=8) for each in (got, wanted))
        raise CheckFailedError("{} is {}, and not {}".format(what, *shown).replace("\n", ""))


def _number(value: int) -> list[np.ndarray]:
    return [np.array([value], np.int64)]


def _library(probe: Probe) -> str:
    engine.load_acl()
    probe.open("library", True)
    source = "the emulator's library" if mode.is_emulated() else "CANN's libraries"
    return f"dlopen found its functions in {source}, and a channel opened"


def _second_init(probe: Probe) -> str:
    status = engine.acl_init()
    if status not in (0, _REPEATED_INIT):
        raise CheckFailedError(f"a second aclInit gave error {status}")
    _expect("a product on the card after it", probe.run(tf.square(tf.random.uniform([], 3, 3))), 9)
    return f"a second call gave {status}, and the card still works"


def _echo(probe: Probe, specs: list[tf.TensorSpec], *messages: list[np.ndarray]) -> None:
    down, up = probe.open("down", True), probe.open("up", False)
    echo = probe.card.put("up", probe.card.get("down", specs))
    for message in messages:
        probe.send(down, message)
        probe.start(echo)
        back = probe.receive(up)
        probe.result()
        _expect("the number of tensors that came back", len(back), len(message))
        for got, sent in zip(back, message):
            _expect("the shape of a tensor that came back", got.shape, sent.shape)
            _expect("a tensor that came back", got, sent)


def _messages(probe: Probe) -> str:
    message: list[np.ndarray] = [
        *_number(2**40),
        np.array([-1, 2], np.int32),
        np.zeros(0, np.int32),
    ]
    message.append(np.array([[0.5, 3]], np.float32))
    _echo(probe, [tf.TensorSpec(each.shape, each.dtype) for each in message], message)
    return "int64, int32, float32 and empty tensors go to the card and back"


def _unknown_shapes(probe: Probe) -> str:
    if probe.backend.static_shapes:
        return "not needed, since shapes are static"
    messages = [[np.arange(4 * n, dtype=np.float32).reshape(n, 4)] for n in (3, 0, 50)]
    _echo(probe, [tf.TensorSpec([None, 4], tf.float32)], *messages)
    return "one get_next reads 3, 0 and 50 rows"


def _order(probe: Probe) -> str:
    requests, replies = probe.open("request", False), probe.open("ack", True)
    got: list[tf.Tensor] = []
    for number in range(3):
        with tf.control_dependencies(got[-1:]):
            got += probe.card.call([tf.constant([number], tf.int64)], "ack", [_NUMBER])
    probe.start(got)
    for number in range(3):
        _expect("the next request", probe.receive(requests), _number(number))
        time.sleep(probe.wait_s / 10)
        if requests.size():
            raise CheckFailedError("the card sent a request before the last one had its reply")
        probe.send(replies, _number(10 + number))
    _expect("the order of the replies", probe.result(), [[10], [11], [12]])
    return "control inputs are kept, so a step can wait for the host's replies"


def _mixed_messages(probe: Probe) -> str:
    up = probe.open("up", False)
    messages: list[list[np.ndarray]] = [[np.arange(4)], [*_number(5), np.ones([300], np.int32)]]
    with tf.control_dependencies([probe.card.put("up", list(map(tf.constant, messages[0])))]):
        probe.start(probe.card.put("up", list(map(tf.constant, messages[1]))))
    for message in messages:
        got = probe.receive(up)
        _expect("a message", np.concatenate(got), np.concatenate(message))
    probe.result()
    return "one channel takes messages of different shapes from several ops"


def _clearing(probe: Probe) -> str:
    down = probe.open("down", True)
    for number in (1, 2):
        probe.send(down, _number(number))
    read = probe.card.get("down", [_NUMBER])
    _expect("the first message", probe.run(read), _number(1))
    time.sleep(probe.wait_s / 10)  # A card that reads ahead would now have the second.
    down.clear()
    probe.send(down, _number(3))
    _expect("the message after a clearing", probe.run(read), _number(3))
    return "the host takes back what the card has not read, with no need of CleanChannel"


def _full_outfeed(probe: Probe) -> str:
    up = probe.open("up", False, capacity=2)
    sent: list[tf.Operation] = []
    for number in range(5):
        with tf.control_dependencies(sent[-1:]):
            sent.append(probe.card.put("up", [tf.constant([number], tf.int64)]))
    probe.start(sent[-1])
    probe.until(lambda: up.size() >= 2)
    time.sleep(probe.wait_s)
    _expect("what a full channel passed on", [probe.receive(up)[0][0] for _ in sent], range(5))
    probe.result()
    return f"the card waited {probe.wait_s:g} s on a full channel, and lost nothing"


def _read_timeout(probe: Probe) -> str:
    requests, replies = probe.open("request", False), probe.open("go", True)
    probe.start(probe.card.call([tf.constant([1], tf.int64)], "go", [_NUMBER]))
    probe.receive(requests)
    time.sleep(probe.wait_s)
    probe.send(replies, _number(7))
    _expect("the late message", probe.result(), _number(7))
    return f"the card waited {probe.wait_s:g} s for a message. --wait tries longer"


def _largest_message(probe: Probe) -> str:
    for mib in MESSAGE_MIB:
        records = np.arange(mib << 18, dtype=np.float32).reshape(-1, 256)
        down, up = probe.open(f"down{mib}", True), probe.open(f"up{mib}", False)
        read = probe.card.get(f"down{mib}", [tf.TensorSpec(records.shape, tf.float32)])
        try:
            probe.send(down, [records])
            probe.start(probe.card.put(f"up{mib}", read))
            (back,) = probe.receive(up)
            probe.result()
        except (tf.errors.OpError, engine.EngineError) as error:
            raise CheckFailedError(
                f"a message of {mib} MiB failed: {_first_line(error)}"
            ) from error
        _expect(f"a message of {mib} MiB", back, records)
    return f"a message of {MESSAGE_MIB[-1]} MiB goes both ways"


def _failure_of(probe: Probe, fetches: Any, cause: str) -> tf.errors.OpError:
    try:
        probe.run(fetches)
    except tf.errors.OpError as error:
        return error
    raise CheckFailedError(f"{cause} did not fail the run")


def _abnormal(probe: Probe) -> str:
    down, read = probe.open("down", True), probe.card.get("down", [_NUMBER])
    down.send_error(tf.errors.INTERNAL, "", probe.wait_s)
    if isinstance(_failure_of(probe, read, "an abnormal message"), tf.errors.OutOfRangeError):
        raise CheckFailedError("an abnormal message passes for the end of the input")
    probe.send(down, _number(1))
    _expect("the next message", probe.run(read), _number(1))
    return "an abnormal message fails the run, and the next run works"


def _end_of_sequence(probe: Probe) -> str:
    probe.open("down", True).send_end(probe.wait_s)
    error = _failure_of(probe, probe.card.get("down", [_NUMBER]), "an end of sequence")
    if not isinstance(error, tf.errors.OutOfRangeError):
        raise CheckFailedError(f"an end of sequence gave {type(error).__name__}")
    return "an end of sequence is an OutOfRangeError"


def _assertion(probe: Probe) -> str:
    down, up = probe.open("down", True), probe.open("up", False)
    (value,) = probe.card.get("down", [_NUMBER])
    with tf.control_dependencies([tf.Assert(value[0] > 0, ["The doctor's check:", value])]):
        step = probe.card.put("up", [value])
    probe.send(down, _number(0))
    _failure_of(probe, step, "a false Assert")
    probe.send(down, _number(1))
    probe.run(step)
    _expect("the first message after a false Assert", probe.receive(up), _number(1))
    return "a false Assert on the card stops the run, before the ops that wait for it"


def _loop(probe: Probe) -> str:
    down, up = probe.open("down", True, capacity=4), probe.open("up", False, capacity=4)
    for number in (1, 2, 3, 4):
        probe.send(down, _number(number))
    (value,) = probe.card.get("down", [_NUMBER])
    step, session = probe.card.put("up", [value]), probe.session(iterations=3)
    util = npu.load("estimator.npu.util")

    def run() -> object:
        with session.graph.as_default():
            return session.run([util.set_iteration_per_loop(session, step, 3), value])[1]

    probe.start_call(run)
    fetched = probe.result()
    _expect("what three steps sent", [probe.receive(up)[0][0] for _ in range(3)], [1, 2, 3])
    _expect("the number of messages left after three steps", down.size(), 1)
    _expect("the fetch of three steps", fetched, [3])
    return "a run of 3 steps uses the channels 3 times, and fetches the last step's values"


def _shared_memory(probe: Probe) -> str:
    obstacle = channels.obstacle_to_shared_memory(probe.backend)
    if obstacle is not None:
        return f"not used, so use_shm_swap falls back on channels. {obstacle}"
    start = np.arange(5 * 16, dtype=np.float32).reshape(5, 16)
    fields = [tf.Variable(part, use_resource=False) for part in np.split(start, 2, 1)]
    card, rows = probe.card_end(shared_memory=True), tf.constant([2, 0])
    with tf.control_dependencies([field.op for field in card.swap(0, fields, rows, None)]):
        fields_after = card.swap(0, fields, None, tf.constant([0, 1]))
    cache = tf.concat([tf.gather(field, tf.range(4)) for field in fields_after], 1)
    h2d = probe.open("0_h2d", True, shared_memory=True)
    d2h = probe.open("0_d2h", False, shared_memory=True)
    probe.run([field.initializer for field in fields])
    probe.send(h2d, [-start[:2]])
    wanted = np.stack([-start[1], start[1], -start[0], start[3]])
    _expect("the cache after a swap", probe.run(cache), wanted)
    _expect("the records that a swap sent", probe.receive(d2h)[0], wanted[:2])
    return "rma_swap_multi_tables swaps a table and its slot in place, in each direction"


def _packed_words(probe: Probe) -> str:
    halves = np.array(_HALVES, np.uint16)
    words, count = halves.view(np.float32), len(halves)
    exact = {
        "bfloat16": (halves.astype(np.uint32) << 16).view(np.float32),
        "float16": halves.view(np.float16).astype(np.float32),
    }
    fields = [tf.Variable(tf.zeros([count + 1, 2]), use_resource=False) for _ in exact]
    rows, results = tf.range(count), []
    for dtype, cache in zip(exact, probe.card.swap(0, fields, rows, None)):
        field = Field("weights", 4, dtype=dtype)
        values = packing.widen(tf.gather(cache, rows), field)
        results += [values, packing.round_stochastically(values, field, tf.cast(rows, tf.int64))]
    sent = probe.card.put("up", [tf.concat(results, 1)])
    h2d, up = probe.open("0_h2d", True), probe.open("up", False)
    probe.run([field.initializer for field in fields])
    probe.send(h2d, [np.tile(words, 2)])
    probe.start(sent)
    (got,) = probe.receive(up)
    probe.result()
    wanted = np.concatenate([part for values in exact.values() for part in (values, words)], 1)
    _expect("the bit pattern of some 16-bit rows", got.view(np.uint32), wanted.view(np.uint32))
    return (
        "bfloat16 and float16 rows keep every bit through a swap, a lookup and an update's rounding"
    )


def _of_the_model(probe: Probe, check: Callable[[Checkup], Finding]) -> str:
    def run() -> Finding:
        with tf.Graph().as_default():
            return check(Checkup(is_staged=True))

    probe.start_call(run)
    found = probe.result()
    if not found.is_ok:
        raise CheckFailedError(found.details)
    return str(found.details)


def _stock_ops(probe: Probe) -> str:
    try:
        return _of_the_model(probe, Checkup.staged_ops)
    except tf.errors.OpError:
        # An op that the card lacks breaks a whole graph obscurely. Mixed mode shows which it is.
        _of_the_model(probe, lambda model: model.staged_ops(is_mixed=True))
        raise


def _staged_training(probe: Probe) -> str:
    return _of_the_model(probe, Checkup.staged_training)


_FUNDAMENTAL = 3  # The later checks need these.
CHECKS = (
    Check("acltdt", _library),
    Check("aclInit", _second_init),
    Check("messages", _messages),
    Check("shapes", _unknown_shapes, "Pass init(use_dynamic=False)."),
    Check("mixed", _mixed_messages),
    Check("order", _order),
    Check("clearing", _clearing),
    Check("outfeed", _full_outfeed),
    Check("timeout", _read_timeout, "A step fails if the host is that late."),
    Check(
        "largest", _largest_message, "Keep a step's distinct keys times a record's bytes below it."
    ),
    Check("abnormal", _abnormal),
    Check("end", _end_of_sequence),
    Check("assert", _assertion, "Bad bags and too many keys could pass unnoticed. " + _IN_STEP),
    Check("loop", _loop, "Set iterations_per_loop to 1."),
    Check("shared", _shared_memory, "Pass init(use_shm_swap=False)."),
    Check("halves", _packed_words, "Keep tables at value_dtype=tf.float32."),
    Check("ops", _stock_ops, "Keep to mixed mode."),
    Check("staged", _staged_training),
)
