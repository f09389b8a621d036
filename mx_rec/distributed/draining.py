from mx_rec.distributed.waiting import barrier  # noqa: F401
