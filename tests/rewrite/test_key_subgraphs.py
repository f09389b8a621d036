"""Random key subgraphs: the rewrite changes no bit, and moves exactly what can move."""

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from tests.rewrite import harness
from tests.rewrite.key_ops import MOVABLE, STAYING
from tests.support.models import make_table

SEEDS = 4


def random_model(seed):
    """Between them, the first `SEEDS` seeds use every kind of op."""
    random = np.random.RandomState(seed)
    kinds = [*MOVABLE[seed % SEEDS :: SEEDS], *STAYING[seed % SEEDS :: SEEDS]]
    kinds += [MOVABLE[i] for i in random.randint(len(MOVABLE), size=2)]
    random.shuffle(kinds)
    if seed % 2:
        batch, start = harness.one_shot_batch(), tf.no_op()
    else:
        iterator = tf.data.make_initializable_iterator(harness.dataset())
        batch, start = iterator.get_next(), iterator.initializer
    values = [(batch["id"], True), (harness.parsed(batch), True)]
    plain = sparse_lookup(make_table("plain"), values[1][0], is_grad=False)
    for kind in kinds:
        # Most steps take movable inputs, or little would be left to move.
        choices = values if random.rand() < 0.3 else [value for value in values if value[1]]
        a, can_move = choices[random.randint(len(choices))]
        b, _ = [value for value in values if value[1]][random.randint(2)]
        with tf.name_scope(kind.__name__):
            result = tf.reshape(kind(a, b, batch), tf.shape(a)) % 200
        values.append((result, can_move and kind in MOVABLE))
    made = values[2:]
    fetches = harness.trained(*(value for value, _ in made))
    fetches["used_by_model"] = [value + 1 for value, _ in made]
    fetches.update(old_batch=batch["row"], plain=plain)
    return start, fetches, {value.op.name: can_move for value, can_move in made}


def check(seed):
    seen = {}

    def run(session, model):
        start, fetches, seen["can_move"] = model
        session.run(start)
        seen["step"] = harness.executed(session, fetches)
        return harness.drain(session, fetches)

    outcome = harness.both_ways(lambda: random_model(seed), run)
    assert len(outcome.results) == harness.STEPS - 1
    assert {name: name in outcome.moved for name in seen["can_move"]} == seen["can_move"]
    assert {name for name, can_move in seen["can_move"].items() if not can_move} <= set(
        outcome.stayed
    )
    assert not outcome.moved & set(seen["step"])
    # The first lookup has a table of its own, so no other's keys hold back its prepare op.
    assert outcome.is_ahead[0]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_kind_of_op(seed, control_flow):
    check(seed)


@pytest.mark.parametrize("seed", range(SEEDS, 2 * SEEDS))
def test_more_combinations(seed, control_flow):
    check(seed)
