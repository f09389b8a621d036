"""Which card is this rank's, and the environment variables that tell Huawei's plug-in."""

from __future__ import annotations

import os
from pathlib import Path

from mx_rec import mode
from mx_rec.distributed import rank_table, ranks
from mx_rec.log import warn_once

_CARD = ("ASCEND_DEVICE_ID", "DEVICE_ID")
_DEVICE_FILES = Path("/dev")
_DEFAULT_JOB_ID = "1"

# For each variable that `announce` has changed: what it wrote, and what was there.
_changed: dict[str, tuple[str | None, str | None]] = {}


def get_device_id() -> int:
    """This rank's card: by default, its place on its host. See docs/accelerators.md#which-card.

    Raises:
        ValueError: A variable is malformed, or the rank table has no usable card for a rank.

    Example:
        >>> get_device_id()
        0
    """
    if _given("RANK_TABLE_FILE"):
        return _from_table(os.environ["RANK_TABLE_FILE"])
    local = ranks.local_rank()
    chief = _number("CM_CHIEF_DEVICE")
    if chief is not None:
        card, count = chief + (local or 0), len(_mounted_cards())
        return card % count if count else card
    named = next((card for card in map(_number, _CARD) if card is not None), None)
    if named is None:
        return local or 0
    # Rec SDK's launchers export one card to all ranks, as a rule card 0, and count on `init`.
    is_ascends = _given("ASCEND_DEVICE_ID") or _has_plugin()
    is_for_all = mode.is_rec_sdk() or (named == 0 and is_ascends)
    if is_for_all and local is not None and (local > 0 or ranks.get_local_rank_size() > 1):
        return local
    return named


def _has_plugin() -> bool:
    from mx_rec.backends import npu  # Programs ask for their rank before they import TensorFlow.

    return npu.installed() is not None


def announce(backend: str) -> None:
    """Tells the plug-in this rank's place. Where no card is in play, a bad setting only warns."""
    rank, size = ranks.get_rank_id(), ranks.get_rank_size()
    ranks.local_rank()  # Refuses a job whose ranks cannot be told apart.
    is_used = backend == "ascend" or (backend == "auto" and _has_plugin())
    try:
        _check_job(size, is_used)
        card = str(get_device_id())
    except ValueError as error:
        if is_used or mode.is_rec_sdk():
            raise
        warn_once("%s No card is used here, so the program goes on.", str(error))
        return
    for name in (*_CARD, "DEVICE_INDEX"):
        _set(name, card)
    _set("JOB_ID", _given("JOB_ID") or _DEFAULT_JOB_ID)
    # A program that no launcher started may have its own use for these two.
    is_ours = is_used or ranks.launcher() is not None or bool(_given("RANK_TABLE_FILE"))
    for name, value in (("RANK_ID", rank), ("RANK_SIZE", size)):
        _set(name, str(value) if is_ours else _given(name) or str(value))
    if _given("CM_WORKER_SIZE"):
        _set("RANK_SIZE", None)  # The plug-in refuses both.


def _check_job(size: int, is_used: bool) -> None:
    has_table, workers = bool(_given("RANK_TABLE_FILE")), _number("CM_WORKER_SIZE")
    if has_table and (workers is not None or _given("CM_CHIEF_IP")):
        raise ValueError(
            "HCCL takes either RANK_TABLE_FILE or the CM_ variables, such as CM_WORKER_SIZE, and "
            "both are set. Unset one."
        )
    if workers not in (None, size):
        raise ValueError(
            f"CM_WORKER_SIZE is {workers}, and the launcher started {size}. Make them agree."
        )
    if has_table and ranks.launcher() is None and _number("RANK_ID"):
        raise ValueError(
            f"RANK_ID is {_number('RANK_ID')}, and no MPI launcher started this process, so it would "
            "train alone. Start the ranks with mpiexec, or unset RANK_ID."
        )
    is_named = has_table or any(map(_given, _CARD))
    if is_used and size > 1 and ranks.local_rank() is None and not is_named:
        raise ValueError(
            "The launcher does not tell this rank's place on its host, so every rank would take "
            "card 0. Set RANK_TABLE_FILE, or each rank's ASCEND_DEVICE_ID."
        )


def _from_table(path: str) -> int:
    cards, size = rank_table.cards_by_rank(path), ranks.get_rank_size()
    # Every rank refuses, so that none is left waiting.
    missing = next((rank for rank in range(size) if rank not in cards), None)
    if missing is not None:
        raise ValueError(
            f"RANK_TABLE_FILE, {path!r}, has no card for rank {missing} of {size}. Use a table "
            "that lists every rank."
        )
    # The table has the host's numbers. A container counts the cards that it was given from 0, and
    # so does a process that is shown only some.
    card = _place_among(cards[ranks.get_rank_id()], _mounted_cards(), "this host or container has")
    name = "ASCEND_RT_VISIBLE_DEVICES"
    shown = [ranks.whole_number(name, part) for part in (_given(name) or "").split(",")]
    return _place_among(card, [each for each in shown if each is not None], f"{name} lists")


def _place_among(card: int, cards: list[int], whose: str) -> int:
    if cards and card not in cards:
        raise ValueError(
            f"RANK_TABLE_FILE gives this rank card {card}, and {whose} only {cards}. Make them agree."
        )
    return cards.index(card) if cards else card


def _mounted_cards() -> list[int]:
    """Those that ASCEND_VISIBLE_DEVICES gave a container, or all the host's."""
    numbers = (path.name[len("davinci") :] for path in _DEVICE_FILES.glob("davinci[0-9]*"))
    return sorted(int(number) for number in numbers if number.isdigit())


def _given(name: str) -> str | None:
    """The variable as the user or the launcher set it."""
    value = os.environ.get(name)
    written, before = _changed.get(name, (value, value))
    return before if value == written else value


def _number(name: str) -> int | None:
    return ranks.whole_number(name, _given(name))


def _set(name: str, value: str | None) -> None:
    _changed[name] = (value, _given(name))
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
