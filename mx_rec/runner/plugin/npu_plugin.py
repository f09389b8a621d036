"""`npu_plugin`: settings of the card itself."""

from __future__ import annotations

from typing import Any

from mx_rec.runner.plugin.absent import for_the_card


def set_device_sat_mode(mode: int) -> None:
    """On a card 0 makes an overflow saturate. Here it always gives infinity, as 1 does."""
    if mode not in (0, 1):
        raise ValueError(f"set_device_sat_mode takes 0 (saturate) or 1 (infinity), not {mode!r}.")
    if mode == 0:
        for_the_card("set_device_sat_mode", ["0"])


def is_inf_nan_enabled() -> bool:
    return True


def npu_resource_init(*args: Any, **kwargs: Any) -> None:
    for_the_card("npu_resource_init")


def npu_resource_shutdown() -> None:
    for_the_card("npu_resource_shutdown")


def npu_close() -> None:
    for_the_card("npu_close")
