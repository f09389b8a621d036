"""Rec SDK's call to fuse a table's lookups."""

from mx_rec.config import arguments

__all__ = ["do_merge_lookup"]


def do_merge_lookup(is_train: bool = True) -> None:
    """Has nothing left to do: a table's lookups share their unique rows as they are built."""
    arguments.flag("is_train", is_train)
    arguments.without_meaning("do_merge_lookup", {"is_train": True})
