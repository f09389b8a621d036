"""Rec SDK's call to fuse a table's lookups."""

from mx_rec.config import arguments

__all__ = ["do_merge_lookup"]


def do_merge_lookup(is_train: bool = True) -> None:
    """Has nothing left to do: a table's lookups share their unique rows as they are built.

    Args:
        is_train: The mode whose lookups Rec SDK would fuse.

    Example:
        >>> do_merge_lookup(is_train=True)
    """
    arguments.flag("is_train", is_train)
    arguments.without_meaning("do_merge_lookup", {"is_train": True})
