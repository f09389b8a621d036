"""`mx_rec.convert`: hands a model to the converter for its kind."""

from __future__ import annotations

from typing import Any, Sequence

from mx_rec.config import arguments
from mx_rec.config.conversion import ConversionOptions
from mx_rec.embedding.tables import parse_value_dtype


def convert(
    x: Any,
    min_rows: int = 100_000,
    collision_free: bool = False,
    *,
    lazy_adam: bool = False,
    exclude: Sequence[str] = (),
    device_vocabulary_size: int | None = None,
    host_vocabulary_size: int | None = None,
    ssd_vocabulary_size: int | None = None,
    ssd_data_path: str | Sequence[str] = (".",),
    value_dtype: Any = "float32",
    model_dir: str | None = None,
    dump_graph: bool = False,
) -> Any:
    """Gives a model whose big embedding variables are tables, and whose numbers are the same.

    Trained rows come along. A variable that cannot be converted exactly stays. See docs/convert.md
    and docs/keras-convert.md.

    Args:
        x: A Keras model or an Estimator. It is left as it is.
        min_rows: A variable with fewer rows stays.
        collision_free: Drops the hash buckets, so each value has a row of its own. The numbers change.
        lazy_adam: Also converts what Adam trains, which then moves only the rows of each batch. The
            numbers change. In a Keras model it covers Ftrl and weight decay too.
        exclude: Regular expressions. A variable stays if one is found in its name, or its layer's.
        device_vocabulary_size, host_vocabulary_size, ssd_vocabulary_size, ssd_data_path: As for
            `create_table`, for each table. A size of None is chosen, to make room for every row.
        value_dtype: As for `create_table`, for each table. With 16 bits the numbers change, by rounding.
        model_dir: For an Estimator's checkpoints. The default is that of `x`, or if that holds a
            checkpoint of the unconverted model, its folder `converted`.
        dump_graph: Whether an Estimator writes `./export_graph`, which `mx-rec graph` shows.

    Returns:
        A model of the same kind. Its `conversion_report` says what became of each variable; an
        Estimator's is about the latest graph that it built.

    Raises:
        TypeError: `x` is no such model, or an argument has the wrong type.
        ValueError: A size is out of range, or a Keras model holds something that cannot be copied.

    Example:
        >>> column = tf.feature_column.categorical_column_with_hash_bucket("item", 10**6)
        >>> estimator = convert(tf.estimator.LinearClassifier([column], model_dir="clicks"))
        >>> _ = estimator.train(lambda: ({"item": [["tea"], ["jam"]]}, [0, 1]), steps=1)
        >>> print(estimator.conversion_report)
        1 of 1 big embedding variables became tables...
    """
    options = ConversionOptions(
        min_rows,
        collision_free,
        lazy_adam,
        exclude,
        device_vocabulary_size,
        host_vocabulary_size,
        ssd_vocabulary_size,
        ssd_data_path,
        parse_value_dtype("value_dtype", value_dtype),
    )
    dump_graph = arguments.flag("dump_graph", dump_graph)
    if _is_a(x, "Estimator", "tensorflow_estimator"):
        from mx_rec.graph.converting import estimator

        return estimator.converted(x, options, model_dir, dump_graph)
    if _is_a(x, "Model", "keras") or _is_a(x, "Model", "tf_keras"):
        if model_dir is not None or dump_graph:
            raise TypeError("model_dir and dump_graph are for an Estimator. Leave them out.")
        from mx_rec.keras.converting import model

        return model.converted(x, options)
    raise TypeError(
        f"convert takes an Estimator or a Keras model, not {x!r}. For a MonitoredTrainingSession, "
        "add mx_rec.graph.ConvertHook() to its hooks."
    )


def _is_a(x: object, name: str, package: str) -> bool:
    """By name, since a release of TensorFlow may lack the class."""
    return any(b.__name__ == name and b.__module__.startswith(package) for b in type(x).__mro__)
