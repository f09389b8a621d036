"""Frozen values and their checks. Nothing here imports TensorFlow."""
