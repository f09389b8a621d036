"""Reads environment variables as people write them."""

from __future__ import annotations

import os

FLAG_WORDS = {"1": True, "true": True, "0": False, "false": False}


def flag(name: str) -> bool:
    """False if the variable is unset or empty. Any other word than ours is a ValueError."""
    text = os.environ.get(name, "").strip() or "0"
    if text.lower() not in FLAG_WORDS:
        raise ValueError(f"{name} must be 0 or 1, or true or false, not {text!r}.")
    return FLAG_WORDS[text.lower()]
