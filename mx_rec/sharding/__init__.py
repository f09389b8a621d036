"""The routes over several ranks, one for each sync mode. See docs/distributed.md."""

from mx_rec.sharding.geo import GeoRoute
from mx_rec.sharding.queued import AsyncRoute
from mx_rec.sharding.sync import ShardedRoute

ROUTES = {"sync": ShardedRoute, "half_async": AsyncRoute, "async": AsyncRoute, "geo": GeoRoute}
