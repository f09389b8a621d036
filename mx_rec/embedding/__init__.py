"""Lookup, backward, update and save, as functions of tensors. Nothing here edits a built op."""
