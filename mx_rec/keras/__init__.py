"""Tables as Keras layers, for Keras 2 and 3 on TensorFlow 2.15 and later. See docs/keras.md."""

from mx_rec.keras.layers import Embedding, EmbeddingCollection
from mx_rec.keras.optimizers import for_tables
from mx_rec.keras.table import KerasTable

__all__ = ["Embedding", "EmbeddingCollection", "KerasTable", "for_tables"]
