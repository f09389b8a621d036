"""A random program as plain data, and the ways to place it. The seed alone decides each."""

import random
from dataclasses import dataclass, field, replace

import numpy as np

from tests.support.reference import OPTIMIZERS

BATCHES, FEATURES, WIDTH = 10, 3, 3
EDGE_KEYS = [0, -2, 2**31, 2**32, -(2**63), 2**63 - 1]
# How often each comes. "forward" looks keys up and updates nothing; "skip" only takes a batch.
ACTIONS = {
    "train": 14,
    "forward": 1,
    "skip": 1,
    "rewind": 1,
    "evaluate": 2,
    "threshold": 1,
    "save": 2,
    "roll_back": 1,
}


@dataclass(frozen=True)
class Lookup:
    feature: int
    combiner: object
    is_sparse: bool
    is_weighted: bool
    is_grad: bool
    default: object
    through: str  # What lies between the batch and the lookup.
    scale: float


@dataclass(frozen=True)
class Table:
    name: str
    dim: int
    dtype: str
    optimizer: str
    admit: object
    coefficient: int
    expire: object
    padding: tuple
    lookups: tuple


@dataclass(frozen=True)
class Program:
    seed: int
    tables: tuple
    micro_batches: int
    evict_every: int
    actions: tuple = field(repr=False)  # Each a name, and a number that chooses its details.
    keys: list = field(repr=False)
    batches: list = field(repr=False)


@dataclass(frozen=True)
class Placement:
    rewrite: bool
    settings: dict
    tables: dict  # By name, more arguments of create_table.
    transport: object = None  # Of staged swaps, or None for the default backend.


def generate(seed):
    r = random.Random(seed)
    drawn = [
        r.choice([r.randrange(1000), r.getrandbits(62)]) for _ in range(r.choice([5, 40, 200]))
    ]
    keys = sorted({*EDGE_KEYS, *drawn})
    times = np.cumsum([1000] + [r.choice([0, 1, 5, -3]) for _ in range(BATCHES - 1)])
    names = r.choices(list(ACTIONS), list(ACTIONS.values()), k=60)
    names.insert(r.randrange(15, 45), "move")
    return Program(
        seed,
        tables=tuple(_table(r, f"t{i}") for i in range(r.choice([1, 1, 2]))),
        micro_batches=r.choice([1, 1, 1, 2, 3]),
        evict_every=r.choice([1, 3, 4]),
        actions=tuple((name, r.randrange(1000)) for name in names),
        keys=keys,
        batches=[_batch(r, keys, time) for time in times],
    )


def _batch(r, keys, time):
    size = r.choice([0, 1, 2, 4, 6, 6, 6])
    pool = r.choice([keys, keys, keys, keys[:8], [r.choice(keys)], [-1]])
    ids = [-1 if r.random() < 0.2 else r.choice(pool) for _ in range(size * FEATURES * WIDTH)]
    return {
        "ids": np.array(ids, np.int64).reshape(size, FEATURES, WIDTH),
        "weights": np.float32([r.uniform(0.5, 1.5) for _ in range(size * WIDTH)]).reshape(
            size, WIDTH
        ),
        "label": np.float32([r.uniform(-1, 1) for _ in range(size)]),
        "time": np.int64([time + r.randrange(3) for _ in range(size)]),
    }


def _table(r, name):
    return Table(
        name,
        dim=r.choice([1, 3, 33]),
        optimizer=r.choice([*OPTIMIZERS, "wrapped"]),
        admit=r.choice([None, 2, 5]),
        coefficient=r.choice([1, 1, 2]),
        dtype=r.choice(["float32", "float32", "bfloat16", "float16"]),
        expire=r.choice([None, 1, 6]),
        padding=r.choice([(), (), (0,), (0, -(2**63))]),
        lookups=tuple(_lookup(r, i == 0) for i in range(r.choice([1, 2, 3]))),
    )


def _lookup(r, is_first):
    combiner = r.choice([None, None, "sum", "mean", "sqrtn"])
    return Lookup(
        feature=r.randrange(FEATURES),
        combiner=combiner,
        is_sparse=bool(combiner) and r.random() < 0.5,
        is_weighted=bool(combiner) and r.random() < 0.5,
        is_grad=is_first or r.random() < 0.7,
        default=r.choice([None, None, 0.25]),
        through=r.choice(["nothing", "text", "variable"]),
        scale=r.uniform(0.06, 0.2),
    )


def stageable(program):
    """Without what keeps a table's swaps in the step."""

    def ahead(lookup):
        return replace(lookup, through="nothing") if lookup.through == "variable" else lookup

    tables = (replace(table, lookups=tuple(map(ahead, table.lookups))) for table in program.tables)
    return replace(program, tables=tuple(tables), micro_batches=1)


def over(transport, placement, swap, is_dynamic=True):
    settings = transport.settings(swap=swap, use_dynamic=is_dynamic, **placement.settings)
    return Placement(placement.rewrite or swap == "staged", settings, placement.tables, transport)


def plain_placement(program):
    """Every key cached, and nothing moved into the pipeline."""
    sizes = {"device_vocabulary_size": 2 * len(program.keys)}
    return Placement(False, {}, {table.name: sizes for table in program.tables})


def random_placement(program, r, ranks):
    settings = {
        "incremental_saves": r.choice([0, 2, 50]),
        "prefetch_batches": r.choice([0, 1, 10]),
        "engine_threads": r.choice([1, 3]),
    }
    tables = {table.name: _tiers(program, table, r, ranks) for table in program.tables}
    return Placement(r.random() < 0.75, settings, tables)


def _tiers(program, table, r, ranks):
    features = [lookup.feature for lookup in table.lookups]
    step = max(len(set(batch["ids"][:, features].ravel()) - {-1}) for batch in program.batches)
    cache, room = max(1, step * program.micro_batches) * ranks, 2 * len(program.keys)
    tiers = r.choice(
        [(room, 0, 0), (cache, cache + room, 0), *[(cache, r.choice([1, 9]), room)] * 2]
    )
    names = [f"{tier}_vocabulary_size" for tier in ("device", "host", "ssd")]
    # Replicas evict a step late, which the reference does not model.
    is_dp = table.expire is None and r.random() < 0.3
    return dict(zip(names, tiers), enable_merge=r.random() < 0.4, is_dp=is_dp)
