from mx_rec.distributed.pubsub import publish as post  # noqa: F401
from mx_rec.distributed.pubsub import subscribe  # noqa: F401
