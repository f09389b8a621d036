"""`start_asc_pipeline`: readies the tables, and moves nothing into the dataset."""

from mx_rec.compat import tf
from mx_rec.core import caps, lowering


def start_asc_pipeline() -> None:
    """Inserts the swap ops and step caps in the default graph. Call it once the model is complete."""
    plan = lowering.plan(tf.get_default_graph())
    caps.apply(plan.groups)
    plan.apply()
