"""What a session's `NpuOptimizer` entry asks of the partitioner."""

from __future__ import annotations

import dataclasses
from typing import Any

from mx_rec.compat import plugin, session_runs, tf
from mx_rec.emulator.supported import SupportedOps

# The settings that would change the partition in ways that are not emulated: field and default.
_FIXED = {
    "in_out_pair": ("s", b""),
    "job": ("s", b"localhost"),
    "lower_functional_ops": ("b", False),
    "frozen_variable": ("b", False),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    is_mixed: bool = False
    has_variables_on_host: bool = False
    sends_batches_to_card: bool = False
    iterations: int = 1
    supported: SupportedOps = dataclasses.field(default_factory=SupportedOps)


def read(config: tf.ConfigProto, supported: SupportedOps, target: bytes | None) -> Settings | None:
    """None if the plug-in would leave this session alone."""
    given = plugin.parameters(config)

    def value(name: str, field: str, default: object) -> Any:
        return getattr(given[name], field) if given and name in given else default

    if given is None or not value("use_off_line", "b", True):
        return None
    if target:
        raise ValueError(
            f"The emulated card is in this process, and the session's target is {target!r}. "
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
    if count > 1 and not session_runs.are_wrapped():
        raise ValueError(
            f"The emulated card cannot honour iterations_per_loop={count} here. Start the program "
            "with `mx-rec run --emulate`, or set it to 1."
        )
    placement = value("variable_placement", "s", b"Device")
    if placement not in (b"Device", b"Host"):
        raise ValueError(f"variable_placement is {placement!r}. Set it to 'Device' or 'Host'.")
    return Settings(
        is_mixed=bool(value("mix_compile_mode", "b", False)),
        has_variables_on_host=placement == b"Host",
        sends_batches_to_card=bool(value("enable_data_pre_proc", "b", False)),
        iterations=count,
        supported=supported,
    )
