"""Checkpoints outside a Saver: reading and writing them, warm start, and export for serving."""
