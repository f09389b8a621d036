"""The steps of `mx_rec.saver.freeze`. They edit protocol buffers, and run none of the model."""
