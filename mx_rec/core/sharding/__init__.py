"""The routes over several ranks, one for each sync mode. See docs/distributed.md."""

from mx_rec.core.sharding.geo import GeoRoute
from mx_rec.core.sharding.queued import AsyncRoute
from mx_rec.core.sharding.sync import ShardedRoute

ROUTES = {"sync": ShardedRoute, "half_async": AsyncRoute, "async": AsyncRoute, "geo": GeoRoute}
