"""Turns the big `Embedding` layers of a Keras model into tables. See docs/keras-convert.md."""
