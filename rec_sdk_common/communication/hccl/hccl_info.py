"""This process's place in the job."""

from mx_rec.distributed.cards import get_device_id
from mx_rec.distributed.ranks import get_local_rank_size, get_rank_id, get_rank_size

__all__ = ["get_device_id", "get_local_rank_size", "get_rank_id", "get_rank_size"]
