"""The ordinary variables of a checkpoint."""

from __future__ import annotations

import numpy as np

from mx_rec.compat import tf
from mx_rec.native.checkpoint_ops import entry_name
from mx_rec.saver import bundle


class DenseVariables:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        with bundle.reported(prefix):
            self._reader = tf.train.NewCheckpointReader(prefix)
            dtypes = self._reader.get_variable_to_dtype_map()
        self.names = sorted(
            name
            for name, dtype in dtypes.items()
            if dtype.is_numpy_compatible and not name.endswith(entry_name(""))
        )

    def read(self, name: str) -> np.ndarray:
        """Checks the checksum."""
        with bundle.reported(self._prefix):
            value = self._reader.get_tensor(name)
        return np.asarray(value, object if isinstance(value, bytes) else None)

    def verify(self) -> None:
        for name in self.names:
            self.read(name)

    def global_step(self) -> int | None:
        step = self.read("global_step") if "global_step" in self.names else None
        return int(step) if step is not None and step.ndim == 0 and step.dtype.kind == "i" else None
