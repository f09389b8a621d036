"""A table in each of Keras's and TensorFlow's ways of saving. See docs/keras-saving.md."""
