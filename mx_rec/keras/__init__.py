"""Tables as Keras layers, for Keras 2 and 3 on TensorFlow 2.15 and later. See docs/keras.md."""

from mx_rec.keras.callbacks import EvictCallback, SilentFaultCallback, StatisticsCallback
from mx_rec.keras.converting import layer as _converted  # noqa: F401  For `load_model`.
from mx_rec.keras.layers import Embedding, EmbeddingCollection
from mx_rec.keras.optimizers import for_tables
from mx_rec.keras.ranks_callback import SyncRanksCallback
from mx_rec.keras.rowwise import RowwiseAdagrad, RowwiseAdam
from mx_rec.keras.table import KerasTable

__all__ = [
    "Embedding",
    "EmbeddingCollection",
    "EvictCallback",
    "KerasTable",
    "RowwiseAdagrad",
    "RowwiseAdam",
    "SilentFaultCallback",
    "StatisticsCallback",
    "SyncRanksCallback",
    "for_tables",
]
