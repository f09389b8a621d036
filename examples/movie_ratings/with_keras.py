"""Predicts whether a user will like a movie, with a factorization machine under Keras's `fit`."""

from __future__ import annotations

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import flags as shared_flags
import keras
import ratings
import tensorflow as tf

from mx_rec.keras import Embedding, for_tables

FACTORS = 8


@keras.utils.register_keras_serializable("movie_ratings")
class Score(keras.layers.Layer):
    """A row is a bias and then the factors."""

    def call(self, user: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
        products = tf.reduce_sum(user[:, 1:] * item[:, 1:], axis=1, keepdims=True)
        return user[:, :1] + item[:, :1] + products / 4


def build_model(cache_rows: int) -> keras.Model:
    inputs, rows = {}, {}
    for feature, name in {"user": "users", "movie": "movies", "genre": "genres"}.items():
        inputs[feature] = keras.Input([None], dtype="string", name=feature)
        rows[feature] = Embedding(
            1 + FACTORS,
            name=name,
            key_dtype="string",
            combiner="mean",
            embeddings_initializer=keras.initializers.RandomNormal(stddev=0.01, seed=0),
            device_vocabulary_size=cache_rows,  # Few of the users and movies fit.
            host_vocabulary_size=max(cache_rows, 10_000_000),
        )(inputs[feature])
    return keras.Model(inputs, Score()(rows["user"], rows["movie"] + rows["genre"]))


def dataset_of(log: ratings.Log, batch_size: int) -> tf.data.Dataset:
    features = {
        "user": log["user"][:, None],
        "movie": log["movie"][:, None],
        "genre": tf.strings.split(
            log["genres"], "|"
        ).to_tensor(),  # Padded with "", which is no key.
    }
    return tf.data.Dataset.from_tensor_slices((features, log["liked"][:, None])).batch(batch_size)


def run(flags: argparse.Namespace) -> None:
    train, test = ratings.load(flags.data, flags.rows, flags.liked_from)
    model = build_model(flags.cache_rows)
    model.compile(
        for_tables(keras.optimizers.Adagrad(0.3, initial_accumulator_value=0.9)),
        keras.losses.BinaryCrossentropy(from_logits=True, reduction="sum"),
        metrics=[keras.metrics.AUC(num_thresholds=1000, from_logits=True, name="auc")],
    )
    model.fit(dataset_of(train, flags.batch_size), epochs=flags.epochs, shuffle=False, verbose=2)
    for layer in map(model.get_layer, ("users", "movies", "genres")):
        print(
            "{}: {keys} keys, {swapped_out} swapped out".format(layer.name, **layer.table.stats())
        )
    if flags.save:
        model.save(flags.save)
        model = keras.models.load_model(flags.save)
    print(f"auc={model.evaluate(dataset_of(test, 4096), verbose=0, return_dict=True)['auc']:.4f}")


def main() -> None:
    parser = shared_flags.parser(__doc__, cache_rows=1024, is_rewritten=False)
    parser.add_argument(
        "--save", metavar="FILE.keras", help="save the model, and evaluate that file"
    )
    try:
        run(parser.parse_args())
    except (ValueError, OSError, tf.errors.OpError) as error:
        raise SystemExit(f"error: {getattr(error, 'message', error)}") from None


if __name__ == "__main__":
    main()
