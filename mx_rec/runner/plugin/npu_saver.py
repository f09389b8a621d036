"""`NPUSaver`."""

from mx_rec.compat import tf


class NPUSaver(tf.train.Saver):
    """The card's first gathers weights whose updates are sharded over the ranks. Here none is."""
