"""A step's end of the channels between it and the host. See docs/channels.md."""

from __future__ import annotations

import abc
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

from mx_rec import mode
from mx_rec.backends import npu, shared_memory
from mx_rec.backends.stock_kernels import in_place
from mx_rec.compat import graphs, tf
from mx_rec.compat.variables import buffer_of
from mx_rec.config.table import TableConfig
from mx_rec.log import warn_once
from mx_rec.native import channel_ops, engine

if TYPE_CHECKING:
    from mx_rec.backends.base import Backend

PROCESS, ACLTDT = "process", "acltdt"
# On a swap through shared memory, for the graph tool: the queue that it reads, a space, and the
# one that it writes. An idle queue has no name.
QUEUES_ATTRIBUTE = "_mx_rec_queues"
_AMPLE = 64 * 2**20  # For a small cache, whose batches may have more keys than it has rows.

# A graph holds only the addresses of a card's queues, which must last as long as it does.
_queues_of: weakref.WeakKeyDictionary[tf.Graph, list[object]] = weakref.WeakKeyDictionary()


class Transport(NamedTuple):
    name: str
    shared_memory: bool  # Whether records go through it, and not through channels.

    def channels(
        self,
        backend: Backend,
        prefix: str,
        planner: tf.Tensor | None,
        device_id: int,
        timeout_s: float,
    ) -> Channels:
        """In the process, `planner` is the channels' scope. A card has a timeout of its own."""
        if self.name == ACLTDT:
            return CardChannels(backend, prefix, self.shared_memory, device_id, timeout_s)
        scope = channel_ops.Scope(planner, timeout_s)
        return ProcessChannels(backend, prefix, self.shared_memory, scope)


def choose(backend: Backend, shared_memory: bool, tables: Sequence[TableConfig] = ()) -> Transport:
    """Call it before the host opens a channel. It warns if it declines shared memory."""
    if backend.is_clustered and mode.is_emulated():
        from mx_rec.emulator import channel_ops as emulated

        emulated.use_library()
    obstacle = obstacle_to_shared_memory(backend, tables) if shared_memory else None
    if obstacle is not None:
        warn_once("Swaps go through channels, and not through shared memory. %s", obstacle)
    return Transport(ACLTDT if backend.is_clustered else PROCESS, shared_memory and not obstacle)


def obstacle_to_shared_memory(backend: Backend, tables: Sequence[TableConfig] = ()) -> str | None:
    for table in tables:
        widths = table.layout.widths
        if len(widths) > channel_ops.MOST_SWAPPED_TABLES:
            return (
                f"Table '{table.name}' has {len(widths)} fields, its weights and its slots, and "
                f"rma_swap_multi_tables takes {channel_ops.MOST_SWAPPED_TABLES}."
            )
        # Huawei's kernel takes the first field's width for all, and checks no other.
        if len(set(widths)) > 1:
            return (
                f"The weights and slots of table '{table.name}' take {widths} 32-bit words for a "
                "key, and rma_swap_multi_tables needs one width for all."
            )
    if not backend.is_clustered:
        kind = tf.DeviceSpec.from_string(backend.device).device_type
        return None if kind == "CPU" else f"rma_swap_multi_tables has no kernel for a {kind}."
    if shared_memory.is_real_card() and not shared_memory.has_huawei_kernel():
        return shared_memory.NO_KERNEL
    try:
        engine.check_chip_shares_memory()
    except engine.EngineError as error:
        return str(error)
    return None


class Channels(abc.ABC):
    """Channels are named without their prefix. Every op obeys the control dependencies in force."""

    def __init__(self, backend: Backend, prefix: str, has_shared_memory: bool) -> None:
        self._on = backend
        self._prefix = prefix
        self._has_shared_memory = has_shared_memory

    @abc.abstractmethod
    def get(self, channel: str, specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
        """The next message from the host."""

    @abc.abstractmethod
    def put(self, channel: str, tensors: Sequence[tf.Tensor]) -> tf.Operation:
        """Gives the host one message."""

    @abc.abstractmethod
    def call(
        self, request: Sequence[tf.Tensor], reply_channel: str, specs: Sequence[tf.TensorSpec]
    ) -> list[tf.Tensor]:
        """Puts a message on "request", and gives the host's reply."""

    def swap(
        self,
        member: int,
        fields: Sequence[tf.Variable],
        in_rows: tf.Tensor | None,
        out_rows: tf.Tensor | None,
    ) -> list[tf.Tensor]:
        """Puts the records of `out_rows` on d2h, and then writes those of h2d to `in_rows`.

        None means no message on that channel. It gives each field, by ref, once it is done.
        """
        given = [rows for rows in (in_rows, out_rows) if rows is not None]
        with self._on.device_scope(), tf.control_dependencies(given):
            if self._has_shared_memory:
                done = self._swap_shared(member, fields, in_rows, out_rows)
                with tf.control_dependencies([done]):
                    return [self._in_place(field) for field in fields]
            sent = []
            if out_rows is not None:
                parts = [tf.gather(self._in_place(field), out_rows) for field in fields]
                sent.append(self.put(f"{member}_d2h", [tf.concat(parts, 1)]))
            with tf.control_dependencies(sent):
                if in_rows is None:
                    return [self._in_place(field) for field in fields]
                widths = [field.shape.as_list()[1] for field in fields]
                spec = tf.TensorSpec([in_rows.shape.num_elements(), sum(widths)], tf.float32)
                (records,) = self.get(f"{member}_h2d", [spec])
            in_rows, records = self._matched(in_rows, records)
            return [
                tf.raw_ops.ScatterUpdate(ref=buffer_of(field), indices=in_rows, updates=part)
                for field, part in zip(fields, tf.split(records, widths, 1))
            ]

    def _swap_shared(
        self,
        member: int,
        fields: Sequence[tf.Variable],
        in_rows: tf.Tensor | None,
        out_rows: tf.Tensor | None,
    ) -> tf.Operation:
        """The kernel uses both its queues, so a swap that goes one way gives it an idle one."""
        down, idle_up = self._queues(f"{member}_h2d", fields, in_rows)
        up, idle_down = self._queues(f"{member}_d2h", fields, out_rows)
        statuses = self._run_kernel(
            _as_int64(in_rows),
            _as_int64(out_rows),
            [self._in_place(field) for field in fields],
            idle_down if in_rows is None else down,
            idle_up if out_rows is None else up,
        )
        ways = (("h2d", in_rows), ("d2h", out_rows))
        names = ["" if rows is None else self._named(f"{member}_{way}") for way, rows in ways]
        graphs.set_text(statuses.op, QUEUES_ATTRIBUTE, " ".join(names))
        return self._succeeded(statuses)

    def _matched(self, rows: tf.Tensor, records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The two, for a scatter. In the process a call drops any reply that came too late."""
        return rows, records

    def _succeeded(self, statuses: tf.Tensor) -> tf.Operation:
        """Our kernel fails by itself."""
        return statuses.op

    def _named(self, channel: str) -> str:
        return f"{self._prefix}_{channel}"

    @abc.abstractmethod
    def _in_place(self, field: tf.Variable) -> tf.Tensor:
        """The field's own memory, as it is once the control dependencies have run."""

    @abc.abstractmethod
    def _queues(
        self, channel: str, fields: Sequence[tf.Variable], rows: tf.Tensor | None
    ) -> tuple[Any, Any]:
        """The addresses of the channel's queue in shared memory, and of its idle queue."""

    @abc.abstractmethod
    def _run_kernel(
        self,
        in_rows: tf.Tensor,
        out_rows: tf.Tensor,
        tables: Sequence[tf.Tensor],
        swap_in: Any,
        swap_out: Any,
    ) -> tf.Tensor: ...


class ProcessChannels(Channels):
    """For a GPU or a second CPU device. TensorFlow copies between these ops and the device."""

    def __init__(
        self, backend: Backend, prefix: str, has_shared_memory: bool, scope: channel_ops.Scope
    ) -> None:
        super().__init__(backend, prefix, has_shared_memory)
        self._scope = scope

    def get(self, channel: str, specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
        with self._on.host_scope():
            return self._shown(channel_ops.get(self._scope, self._named(channel), specs))

    def put(self, channel: str, tensors: Sequence[tf.Tensor]) -> tf.Operation:
        with self._on.host_scope():
            return channel_ops.put(self._scope, self._named(channel), tensors)

    def call(
        self, request: Sequence[tf.Tensor], reply_channel: str, specs: Sequence[tf.TensorSpec]
    ) -> list[tf.Tensor]:
        channel, replies = self._named("request"), self._named(reply_channel)
        with self._on.host_scope():
            return self._shown(channel_ops.call(self._scope, channel, request, replies, specs))

    def _shown(self, message: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [self._on.with_shape(tensor) for tensor in message]

    def _in_place(self, field: tf.Variable) -> tf.Tensor:
        return tf.raw_ops.RefIdentity(input=buffer_of(field))

    def _queues(
        self, channel: str, fields: Sequence[tf.Variable], rows: tf.Tensor | None
    ) -> tuple[Any, Any]:
        with self._on.host_scope():
            return channel_ops.queue_addresses(self._scope, self._named(channel))

    def _run_kernel(
        self,
        in_rows: tf.Tensor,
        out_rows: tf.Tensor,
        tables: Sequence[tf.Tensor],
        swap_in: Any,
        swap_out: Any,
    ) -> tf.Tensor:
        timeout_s = self._scope.timeout_s
        return channel_ops.rma_swap(in_rows, out_rows, tables, swap_in, swap_out, timeout_s)


class CardChannels(Channels):
    """For an Ascend card, with the plug-in's ops. A field's last row is spare."""

    def __init__(
        self, backend: Backend, prefix: str, has_shared_memory: bool, device: int, timeout_s: float
    ) -> None:
        super().__init__(backend, prefix, has_shared_memory)
        self._device = device
        self._timeout_s = timeout_s
        self._ops = npu.load("estimator.npu_ops")

    def get(self, channel: str, specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
        with self._on.device_scope():
            return list(
                self._ops.gen_npu_ops.get_next(
                    output_types=[spec.dtype for spec in specs],
                    output_shapes=[spec.shape for spec in specs],
                    channel_name=self._named(channel),
                )
            )

    def put(self, channel: str, tensors: Sequence[tf.Tensor]) -> tf.Operation:
        with self._on.device_scope():
            return self._ops.outfeed_enqueue_op(
                channel_name=self._named(channel), inputs=list(tensors)
            )

    def call(
        self, request: Sequence[tf.Tensor], reply_channel: str, specs: Sequence[tf.TensorSpec]
    ) -> list[tf.Tensor]:
        with tf.control_dependencies([self.put("request", request)]):
            return self.get(reply_channel, specs)

    def _matched(self, rows: tf.Tensor, records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # After a run that timed out, the next may take its go, and so parts of two plans. It must
        # get as far as its confirmation, where the planner refuses it and clears the channels.
        if rows.shape.is_fully_defined():
            return rows, records
        return rows[: tf.shape(records)[0]], records[: tf.shape(rows)[0]]

    def _in_place(self, field: tf.Variable) -> tf.Tensor:
        return in_place(field)

    def _queues(
        self, channel: str, fields: Sequence[tf.Variable], rows: tf.Tensor | None
    ) -> tuple[Any, Any]:
        # Padding to a power of two can double a swap.
        most_rows = 2 * fields[0].shape.as_list()[0]
        record_bytes = sum(field.shape.as_list()[1] * field.dtype.size for field in fields)
        count = 0 if rows is None else rows.shape.num_elements()
        most_bytes = (
            max(record_bytes * most_rows, _AMPLE) if count is None else record_bytes * count
        )
        queues = engine.card_queues(self._named(channel), self._device, most_bytes)
        _queues_of.setdefault(fields[0].graph, []).extend(queues)
        return queues[0].address, queues[1].address

    def _run_kernel(
        self,
        in_rows: tf.Tensor,
        out_rows: tf.Tensor,
        tables: Sequence[tf.Tensor],
        swap_in: Any,
        swap_out: Any,
    ) -> tf.Tensor:
        return shared_memory.on_card(in_rows, out_rows, tables, swap_in, swap_out, self._timeout_s)

    def _succeeded(self, statuses: tf.Tensor) -> tf.Operation:
        message = "rma_swap_multi_tables timed out on a queue in shared memory. Its statuses:"
        is_done = tf.reduce_all(tf.equal(statuses, 0))
        # tf.Assert would build a branch round it.
        return tf.raw_ops.Assert(condition=is_done, data=[message, statuses])


def _as_int64(rows: tf.Tensor | None) -> tf.Tensor:
    return tf.zeros([0], tf.int64) if rows is None else tf.cast(rows, tf.int64)
