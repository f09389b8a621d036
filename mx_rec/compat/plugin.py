"""What Huawei's plug-in reads from a session's config and from its ops."""

from __future__ import annotations

from mx_rec.compat import tf

ENTRY = "NpuOptimizer"  # Its name among the config's custom optimizers.
STAYS_ON_HOST = "_without_npu_compile"
# For the emulated card, on the ops that stand for one of the card's own, such as a collective.
CARD_OP = "_mx_rec_card_op"


def parameters(config: tf.ConfigProto) -> dict[str, tf.AttrValue] | None:
    """Those of all its entries, or None if it has no entry."""
    optimizers = config.graph_options.rewrite_options.custom_optimizers
    entries = [entry.parameter_map for entry in optimizers if entry.name == ENTRY]
    return {name: entry[name] for entry in entries for name in entry} if entries else None
