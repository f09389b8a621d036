"""Import paths that Rec SDK programs use."""

from mx_rec.distributed.ranks import get_device_id, get_local_rank_size, get_rank_id, get_rank_size
from mx_rec.util import communication

__all__ = ["communication", "get_device_id", "get_local_rank_size", "get_rank_id", "get_rank_size"]
