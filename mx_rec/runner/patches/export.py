"""An Estimator's export, made by every rank, into the directory that is given."""

from __future__ import annotations

import os
from typing import Any, Callable

from mx_rec.compat import estimator_patches
from mx_rec.distributed.ranks import get_rank_id
from mx_rec.saver import joint_export


def install() -> None:
    estimator_patches.wrap_export(_export)


def _export(directory: Any, export_into: Callable[[Any], bytes]) -> bytes:
    # An Exporter keeps a series of exports in its directory, and runs when its own rank evaluates.
    if estimator_patches.is_called_by_exporter():
        return export_into(directory) if get_rank_id() == 0 else os.fsencode(directory)
    return joint_export.export(directory, export_into)
