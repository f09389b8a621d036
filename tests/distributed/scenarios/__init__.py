"""Code that runs on every rank of a job. See `tests.distributed.jobs`."""

from mx_rec.compat import tf
from mx_rec.util import get_rank_id, get_rank_size

RANK, RANKS = get_rank_id(), get_rank_size()
SCENARIOS = {}  # By name: the numbers of ranks, the function, its arguments and its markers.


def scenario(ranks=(2,), cases=((),), marks=()):
    def register(function):
        for case in cases:
            name = "-".join([function.__name__, *map(str, case)])
            SCENARIOS[name] = (ranks, function, case, marks)
        return function

    return register


def one_thread():
    """One inter-op thread, in a pool of the session's own."""
    return tf.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)


def mine(batches):
    """This rank's examples of each batch."""
    return [batch[RANK::RANKS] for batch in batches]


def from_list(batches):
    """A dataset of these int64 batches, of which there may be none."""
    return tf.data.Dataset.from_generator(lambda: iter(batches), tf.int64, [None, None])


def until_end(session, fetches):
    results = []
    while True:
        try:
            results.append(session.run(fetches))
        except tf.errors.OutOfRangeError:
            return results
