"""What this rank has exchanged."""

from __future__ import annotations

from mx_rec.distributed import job as jobs
from mx_rec.native import engine


def traffic() -> dict[str, float]:
    """Totals since the process started. The bytes are all that it gave to MPI and got from it."""
    exchanges, sent, received = (0, 0, 0) if jobs.started() is None else engine.wire_totals()
    return {
        "bytes_sent": sent,
        "bytes_received": received,
        "exchanges": exchanges,
        "seconds_waited": engine.stage_nanoseconds()["exchange"] / 1e9,
    }
