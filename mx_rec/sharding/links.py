"""Each group's `Link`, and the small ops around its exchanges."""

from __future__ import annotations

from mx_rec.backends.base import Fetched
from mx_rec.compat import graphs, tf
from mx_rec.distributed.transport import AllToAllSplits
from mx_rec.v1.lookups.group import Group, anchor, bind, unbound


class Links:
    """A link is made of anchors, since a gradient may need it before the group is lowered."""

    def __init__(self, ranks: int, pads: bool) -> None:
        self._ranks, self._pads = ranks, pads
        self._links: dict[Group, AllToAllSplits] = {}

    def padding(self, group: Group) -> int:
        """The length of each owner's keys, or 0 if it varies."""
        pads = self._pads and not group.table.config.replicated
        return (group.most_keys or 0) if pads else 0

    def of(self, group: Group) -> AllToAllSplits:
        if group not in self._links:
            table, most = group.table, group.most_keys
            with graphs.top_level(table.graph), table.backend.host_scope():
                nothing = unbound(table).rows
                sent = anchor(nothing, [self._ranks], "sent")
                received = anchor(nothing, [self._ranks], "received")
                inverse_indices = anchor(nothing, [None], "received_positions")
                with table.backend.device_scope():
                    rows = anchor(nothing, [None], "owned_rows")
            # A `send_count` is for each rank.
            most_owned = None if most is None else most * self._ranks
            is_per_rank = any(lookup.send_count for lookup in group.lookups)
            self._links[group] = AllToAllSplits(
                sent,
                received,
                inverse_indices,
                rows,
                dim=table.dim,
                is_replicated=table.config.replicated,
                most_asked=most_owned if is_per_rank or self.padding(group) else most,
                most_owned=most_owned,
                padded_to=self.padding(group),
            )
        return self._links[group]

    def bind(self, group: Group, *tensors: tf.Tensor) -> None:
        link = self.of(group)
        for anchored, tensor in zip(
            (link.sent, link.received, link.inverse_indices, link.rows), tensors
        ):
            bind(anchored, tensor)

    def arrange(self, group: Group, fetched: Fetched, places: tf.Tensor | None) -> Fetched:
        """The rows at `places`, or all. Their gradients go to their places among the sent keys."""
        backend, link = group.table.backend, self.of(group)
        if places is None:
            with backend.device_scope():
                return Fetched(fetched.values, fetched.found, places_in(fetched.found))
        with backend.host_scope():
            rows = places_in(places) if link.is_replicated else places
        rows = backend.to_device(rows, link.most_asked, -1)
        places = backend.to_device(places, link.most_asked, 0)
        with backend.device_scope():
            found = tf.gather(fetched.found, places) & (rows >= 0)
        return Fetched(backend.expand(fetched.values, places), found, rows)


def places_in(vector: tf.Tensor) -> tf.Tensor:
    return tf.range(tf.size(vector))


def own_positions(link: AllToAllSplits, rank: int) -> tf.Tensor:
    """Where a replica finds this rank's keys, among those of all ranks."""
    with tf.device(link.inverse_indices.device):
        start = tf.reduce_sum(link.received[:rank])
        return link.inverse_indices[start : start + link.received[rank]]
