"""Finds the movie that a user rates next among all movies, with two towers and `top_k`."""

from __future__ import annotations

import argparse
import collections
import os
import tempfile
from typing import Any, Callable

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import flags as shared_flags
import keras
import numpy as np
import ratings
import tensorflow as tf

from mx_rec.keras import Embedding, for_tables
from mx_rec.saver.freeze import freeze

DIM, HISTORY, NO_KEY = 32, 10, -1
CUTS = (10, 100)


class Towers(tf.Module):
    """A user is the movies that they rated last. A candidate is its row, so the table is the index."""

    def __init__(self, cache_rows: int) -> None:
        def table(name: str, **arguments: Any) -> Embedding:
            return Embedding(
                DIM,
                name=name,
                embeddings_initializer=keras.initializers.RandomNormal(stddev=0.01, seed=0),
                device_vocabulary_size=cache_rows,
                host_vocabulary_size=max(cache_rows, 10_000_000),
                **arguments,
            )

        self.seen, self.movies = table("seen", combiner="sqrtn"), table("movies")
        self.anyone = tf.Variable(tf.fill([DIM], DIM**-0.5))  # The query of a user with no history.

    def query(self, histories: tf.Tensor, training: bool) -> tf.Tensor:
        return self.anyone + self.seen(histories, training=training)

    @tf.function(input_signature=[tf.TensorSpec([None, HISTORY], tf.int64)])
    def recommend(self, histories: tf.Tensor) -> dict[str, tf.Tensor]:
        scores, movies = self.movies.table.top_k(self.query(histories, False), max(CUTS))
        return {"scores": scores, "movies": movies}


def histories_of(users: np.ndarray, movies: np.ndarray) -> np.ndarray:
    """For each rating, the movies that its user rated just before."""
    last: dict[str, list[int]] = collections.defaultdict(lambda: [NO_KEY] * HISTORY)
    histories = []
    for user, movie in zip(users, movies.tolist()):
        histories.append(last[user])
        last[user] = [*last[user][1:], movie]
    return np.array(histories, np.int64)


def train(
    towers: Towers, histories: np.ndarray, movies: np.ndarray, flags: argparse.Namespace
) -> None:
    """Each rating's movie must beat those of other ratings, in the order of their time."""
    optimizer = for_tables(keras.optimizers.Adagrad(0.1))
    weights = [towers.anyone, towers.seen.token, towers.movies.token]
    _, inverse, counts = np.unique(movies, return_inverse=True, return_counts=True)
    others = np.random.RandomState(0).permutation(len(movies))

    @tf.function(reduce_retracing=True)
    def step(history: tf.Tensor, candidates: tf.Tensor, log_counts: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            rows = towers.movies(candidates, training=True)
            own, rivals = tf.split(rows, 2)
            queries = towers.query(history, True)
            # A popular movie is drawn as a rival more often, and must not lose by that.
            own_count, rival_counts = tf.split(log_counts, 2)
            right = tf.reduce_sum(queries * own, 1) - own_count
            wrong = tf.matmul(queries, rivals, transpose_b=True) - rival_counts
            losses = tf.reduce_logsumexp(tf.concat([right[:, None], wrong], 1), 1) - right
            loss = tf.reduce_sum(losses)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return loss

    log_counts = np.log(counts[inverse], dtype=np.float32)
    for epoch in range(flags.epochs):
        total = 0.0
        for start in range(0, len(movies), flags.batch_size):
            batch = np.arange(start, min(start + flags.batch_size, len(movies)))
            both = np.concatenate([batch, others[batch - epoch * flags.batch_size % len(movies)]])
            total += float(step(histories[batch], movies[both], log_counts[both]))
        print(f"epoch {epoch + 1}: loss {total / len(movies):.3f}")


def report(label: str, recommended: np.ndarray, wanted: np.ndarray) -> None:
    """Recall: the share of ratings whose movie was among the first recommended."""
    for cut in CUTS:
        hits = (recommended[..., :cut] == wanted[:, None]).any(1)
        print(f"{label}recall@{cut}={hits.mean():.4f}")


def in_batches(recommend: Callable[..., Any], histories: np.ndarray) -> np.ndarray:
    parts = np.split(histories, range(1024, len(histories), 1024))
    return np.concatenate([recommend(part)["movies"] for part in parts])


def run(flags: argparse.Namespace) -> None:
    early, late = ratings.load(flags.data, flags.rows, flags.liked_from)
    users, ids = (np.concatenate([early[name], late[name]]) for name in ("user", "movie"))
    movies, split = ids.astype(np.int64), len(early["movie"])
    histories = histories_of(users, movies)
    towers = Towers(flags.cache_rows)
    train(towers, histories[:split], movies[:split], flags)
    print("movies: {keys} keys, {cache_keys} in the cache".format(**towers.movies.table.stats()))

    most_rated = collections.Counter(movies[:split].tolist()).most_common(max(CUTS))
    report("most rated: ", np.array([movie for movie, _ in most_rated]), movies[split:])
    if flags.freeze:
        with tempfile.TemporaryDirectory() as export:
            tf.saved_model.save(towers, export, towers.recommend)
            freeze(export, flags.freeze)
        frozen = tf.saved_model.load(flags.freeze)
        report("frozen: ", in_batches(frozen.recommend, histories[split:]), movies[split:])
    report("", in_batches(towers.recommend, histories[split:]), movies[split:])


def main() -> None:
    parser = shared_flags.parser(__doc__, cache_rows=4096, is_rewritten=False)
    parser.add_argument("--freeze", metavar="DIR", help="freeze the model, and evaluate that too")
    try:
        run(parser.parse_args())
    except (ValueError, OSError, tf.errors.OpError) as error:
        raise SystemExit(f"error: {getattr(error, 'message', error)}") from None


if __name__ == "__main__":
    main()
