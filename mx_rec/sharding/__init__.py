"""The sharding strategies over several ranks, one for each sync mode. See docs/distributed.md."""

from mx_rec import backends
from mx_rec.backends.keyed import KeyedBackend
from mx_rec.config.settings import Settings
from mx_rec.distributed import cards
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.embedding.strategy import ShardingStrategy
from mx_rec.sharding.geo import GeoSharding
from mx_rec.sharding.keyed import KeyedSharding
from mx_rec.sharding.queued import AsyncSharding
from mx_rec.sharding.staged import StagingSharding

_BY_MODE = {
    "sync": StagingSharding,
    "half_async": AsyncSharding,
    "async": AsyncSharding,
    "geo": GeoSharding,
}


def choose(settings: Settings) -> ShardingStrategy:
    """A new strategy, with a new backend, for one graph."""
    cards.announce(settings.backend)
    has_peers = get_rank_size() > 1
    backend = backends.choose(settings, has_peers, cards.get_device_id)
    return (
        _BY_MODE[settings.sync_mode](backend, settings) if has_peers else ShardingStrategy(backend)
    )


def choose_keyed(settings: Settings) -> ShardingStrategy:
    """A new strategy, with a new backend, for one table that needs no graph."""
    backend = KeyedBackend(settings.preallocate)
    return KeyedSharding(backend, settings) if get_rank_size() > 1 else ShardingStrategy(backend)
