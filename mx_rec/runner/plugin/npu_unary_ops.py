"""`npu_unary_ops`."""

from __future__ import annotations

import math
from typing import Any

from mx_rec.compat import tf


class _UnaryOps:
    @staticmethod
    def gelu(x: Any) -> tf.Tensor:
        """In the approximation by tanh."""
        x = tf.convert_to_tensor(x)
        return 0.5 * x * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


npu_unary_ops = _UnaryOps()
