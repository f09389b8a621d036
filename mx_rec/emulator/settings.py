"""What a session's `NpuOptimizer` entry asks of the partitioner."""

from __future__ import annotations

import dataclasses
from typing import Any

from mx_rec.compat import devices, plugin, tf
from mx_rec.emulator import supported

# The settings that would change the partition in ways that are not emulated: field and default.
_FIXED = {
    "in_out_pair": ("s", b""),
    "job": ("s", b"localhost"),
    "lower_functional_ops": ("b", False),
    "frozen_variable": ("b", False),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    is_mixed: bool
    has_variables_on_host: bool
    sends_batches_to_card: bool
    iterations: int
    listed_ops: dict[str, bool] | None  # CANN's list, as whether each op is gray.

    def card_has(self, op: str) -> bool:
        if self.listed_ops is None:
            return supported.is_stock_and_numeric(op)
        return op in self.listed_ops and not (self.is_mixed and self.listed_ops[op])


def read(session: tf.Session, listed_ops: dict[str, bool] | None) -> Settings | None:
    """None if the plug-in would leave this session alone."""
    given = plugin.parameters(devices.config_of(session))

    def value(name: str, field: str, default: object) -> Any:
        return getattr(given[name], field) if given and name in given else default

    if given is None or not value("use_off_line", "b", True):
        return None
    if session.sess_str:
        raise ValueError(
            f"The emulated card is in this process, and the session's target is {session.sess_str!r}. "
            f"Leave the target out."
        )
    for name, (field, default) in _FIXED.items():
        if value(name, field, default) != default:
            raise ValueError(
                f"The emulated card cannot honour {name}={value(name, field, default)!r}. Leave it "
                f"out of the {plugin.ENTRY} entry, or set it to {default!r}."
            )
    count = value("iterations_per_loop", "i", 1)
    if count < 1:
        raise ValueError(f"iterations_per_loop is {count}. Set its field `i` to 1 or more.")
    placement = value("variable_placement", "s", b"Device")
    if placement not in (b"Device", b"Host"):
        raise ValueError(f"variable_placement is {placement!r}. Set it to 'Device' or 'Host'.")
    return Settings(
        is_mixed=bool(value("mix_compile_mode", "b", False)),
        has_variables_on_host=placement == b"Host",
        sends_batches_to_card=bool(value("enable_data_pre_proc", "b", False)),
        iterations=count,
        listed_ops=listed_ops,
    )
