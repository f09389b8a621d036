"""`npu_device`, the plug-in for TensorFlow 2: its way into graph mode."""

from __future__ import annotations

from typing import Any

from mx_rec.compat import tf
from mx_rec.compat.plugin import ENTRY
from mx_rec.runner.plugin.absent import NeedsCard
from mx_rec.runner.plugin.npu_plugin import is_inf_nan_enabled, set_device_sat_mode

__all__ = [
    "SessionConfigBuilder",
    "enable_v1",
    "global_options",
    "is_inf_nan_enabled",
    "open",
    "set_device_sat_mode",
]

_GRAPH_MODE = (
    "It is for eager programs. Tables need graph mode: call npu_device.compat.enable_v1()."
)
open = NeedsCard("npu_device.open", _GRAPH_MODE)
global_options = NeedsCard("npu_device.global_options", _GRAPH_MODE)


def enable_v1() -> None:
    tf.disable_v2_behavior()


class SessionConfigBuilder:
    """`session_config` is `config` with a new entry for the card, whose settings are `parameter_map`."""

    def __init__(self, config: tf.ConfigProto | None = None) -> None:
        self.session_config = (
            tf.ConfigProto(allow_soft_placement=True) if config is None else config
        )
        options = self.session_config.graph_options.rewrite_options
        options.remapping = options.OFF
        self.parameter_map: Any = options.custom_optimizers.add(name=ENTRY).parameter_map
