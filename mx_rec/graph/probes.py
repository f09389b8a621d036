"""The rewrite's side of `mx_rec.core.probes`."""

from mx_rec.core.probes import Tensors, of

__all__ = ["Tensors", "of"]
