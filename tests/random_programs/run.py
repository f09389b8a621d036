"""Runs random programs beside their reference. For more seeds than the tests take, in a scratch folder:

[mpiexec -n 2] python -m tests.random_programs.run FIRST LAST [TRANSPORT]

With one of `tests.support.transports`, their swaps are staged.
"""

import contextlib
import copy
import os
import random
import sys

import numpy as np
from numpy.testing import assert_allclose

from mx_rec import distributed
from mx_rec.compat import tf
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.util import get_rank_id, get_rank_size
from tests.random_programs import program as programs
from tests.random_programs.model import Model
from tests.random_programs.reference import Reference
from tests.support.reference import initial_rows
from tests.support.transports import TRANSPORTS

CLOSE = {"rtol": 2e-3, "atol": 2e-4}


class Run:
    """Has a method for each action. `trace` gets the bits of all that they fetch."""

    def __init__(self, program, place, directory):
        self.program, self._place, self._directory = program, place, directory
        self.trace, self._saves, self._next, self._in_round = [], [], 0, 0
        self._open()
        self._references = [
            Reference(spec, dict(zip(program.keys, self._first_rows(spec))), program.seed)
            for spec in program.tables
        ]

    def _open(self, checkpoint=None):
        self.placement = self._place()
        with tf.Graph().as_default():
            self.model = Model(self.program, self.placement, checkpoint)
        self._raw = self.model.session.raw_session()
        self.rewind(self._next)

    def _first_rows(self, spec):
        return np.float64(initial_rows(self.model.tables[spec.name], self.program.keys))

    def _check_loss(self, found, batch, accumulate=False):
        losses = sum(reference.losses(batch, accumulate) for reference in self._references)
        assert_allclose(found, losses[get_rank_id() :: get_rank_size()].sum(), **CLOSE)
        self.trace.append(found.tobytes())

    def _step(self, fetches):
        number, loss, _ = self.model.session.run(
            [self.model.batch["number"], self.model.loss, fetches]
        )
        assert number == self._next
        batch, self._next = self.program.batches[number], (number + 1) % programs.BATCHES
        for reference in self._references:
            reference.observe(batch)
        self._check_loss(loss, batch, accumulate=bool(fetches))

    def check_rows(self):
        distributed.barrier()
        found = self._raw.run(self.model.reads)
        distributed.barrier()
        for reference in self._references:
            rows = found[reference.table.name]
            reference.round_as(dict(zip(self.program.keys, rows)))
            assert_allclose(rows, reference.read(self.program.keys), **CLOSE)
            self.trace.append(rows.tobytes())

    def train(self, _):
        self._step(self.model.train)
        self._in_round = (self._in_round + 1) % self.program.micro_batches
        for reference in self._references if self._in_round == 0 else ():
            reference.update()
            if reference.updates % self.program.evict_every == 0:
                reference.evict()
        if any(reference.unrounded for reference in self._references):
            self.check_rows()

    def forward(self, _):
        # In mid-round its keys would stay cached too, and the cache has no room for that.
        if self._in_round == 0:
            self._step([])

    def skip(self, _):
        assert self._raw.run(self.model.batch["number"]) == self._next
        self._next = (self._next + 1) % programs.BATCHES

    def rewind(self, number):
        self._next = number % programs.BATCHES
        self._raw.run(self.model.rewind, {self.model.first: self._next})

    def evaluate(self, number):
        self._raw.run(self.model.rewind_evaluation, {self.model.first: number})
        distributed.barrier()
        loss = self._raw.run(self.model.evaluation_loss)
        self._check_loss(loss, self.program.batches[number % programs.BATCHES])
        self.check_rows()

    def threshold(self, number):
        self._raw.run(self.model.set_thresholds, {self.model.threshold: 1 + number % 4})
        for reference in self._references:
            reference.threshold = reference.threshold and 1 + number % 4

    def save(self, _):
        path = f"{self._directory}/model-{len(self._saves)}"
        distributed.barrier()
        if get_rank_id() == 0:
            self.model.saver.save(self._raw, path, write_meta_graph=False)
            for reference in self._references:
                chunks = open_checkpoint(path).table(reference.table.name).chunks()
                assert sorted(key for chunk in chunks for key in chunk.keys) == sorted(
                    reference.rows
                )
        distributed.barrier()
        self._saves.append((path, copy.deepcopy(self._references)))

    def _resume(self, references):
        self._references, self._in_round = copy.deepcopy(references), 0
        for reference in self._references:
            reference.sums, reference.threshold = {}, reference.table.admit
        self.check_rows()

    def roll_back(self, number):
        if self._saves:
            path, references = self._saves[number % len(self._saves)]
            distributed.barrier()
            self.model.saver.restore(self._raw, path)
            self._raw.run(self.model.new_round)
            self._resume(references)

    def move(self, number):
        """Goes on in another graph and session, with other tiers."""
        self.save(number)
        self.model.session.close()
        self._open(self._saves[-1][0])
        self._resume(self._references)


def trace_of(program, place, directory):
    os.makedirs(directory, exist_ok=True)
    run = Run(program, place, directory)
    for count, (action, number) in enumerate([*program.actions, ("evaluate", 0), ("save", 0)]):
        try:
            getattr(run, action)(number)
        except Exception as error:
            raise AssertionError(
                f"Action {count}, {action}, of {program} in {run.placement}"
            ) from error
    run.model.session.close()
    return run.trace


def check(seed, directory, transport=None):
    """Against NumPy, and in one process also bit for bit against the plainest placement."""
    program, r, ranks = programs.generate(seed), random.Random(-seed), get_rank_size()
    program = program if transport is None else programs.stageable(program)

    def place(placement, swap):
        is_dynamic = seed % 2 == 0 or ranks > 1
        return (
            placement
            if transport is None
            else programs.over(transport, placement, swap, is_dynamic)
        )

    def at_random():
        return place(programs.random_placement(program, r, ranks), "staged")

    def plainly():
        return place(programs.plain_placement(program), "in_step")

    placed = trace_of(program, at_random, f"{directory}/a")
    if ranks == 1:
        plain = trace_of(program, plainly, f"{directory}/b")
        assert placed == plain, f"The placement changed some bit of {program}"


def main(first, last, name=None):
    tf.disable_eager_execution()
    tf.logging.set_verbosity(tf.logging.ERROR)
    transport = name and TRANSPORTS[name]
    with transport.machine() if transport else contextlib.nullcontext():
        for seed in range(int(first), int(last) + 1):
            check(seed, f"seed-{seed}", transport)
            print(f"Seed {seed} passed.", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
