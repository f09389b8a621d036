"""Saves in full into the directory that it is given, restores that, and saves an increment."""

import faulthandler
import sys

from mx_rec import distributed, files
from mx_rec.compat import tf
from mx_rec.util import get_rank_id, get_rank_size
from mx_rec.util.initialize import init
from tests.checkpoint.helpers import Job
from tests.support.models import zipf_batches

BATCHES = zipf_batches(12)

if __name__ == "__main__":
    faulthandler.enable()
    tf.disable_eager_execution()
    init(incremental_saves=1)
    batches = BATCHES[:, get_rank_id() :: get_rank_size()]
    prefix, job = files.path_of(sys.argv[1]) / "model", Job().train(batches[:10])
    if get_rank_id() == 0:
        job.save(prefix, 1)
    distributed.barrier()
    job.train(batches[:1]).restore(f"{prefix}-1").train(batches[10:])
    if get_rank_id() == 0:
        job.save(prefix, 2)
    distributed.barrier()
