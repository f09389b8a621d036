"""`start_asc_pipeline`: readies the tables, and leaves the dataset alone."""

from mx_rec.compat import tf
from mx_rec.core import lowering


def start_asc_pipeline() -> None:
    """Inserts the swap ops in the default graph. Call it once the model is complete."""
    lowering.plan(tf.get_default_graph()).apply()
