"""What this rank has exchanged."""

from __future__ import annotations

from mx_rec.distributed import job as jobs
from mx_rec.distributed.exchanges import Exchanges
from mx_rec.distributed.runs import Runs


def traffic() -> dict[str, float]:
    """Totals since the process started. The bytes are all that it gave to MPI and got from it."""
    job = jobs.started()
    return {
        "bytes_sent": 0 if job is None else job.wire.bytes_sent,
        "bytes_received": 0 if job is None else job.wire.bytes_received,
        "exchanges": 0 if job is None else job.part(Exchanges).started,
        "seconds_waited": 0.0 if job is None else job.part(Runs).seconds_waited,
    }
