"""A RunConfig for ranks that share one `model_dir`."""

from __future__ import annotations

from typing import Any

from mx_rec.compat import tf
from mx_rec.distributed.ranks import get_rank_id, get_rank_size


def run_config(config: Any = None, **arguments: Any) -> Any:
    """An Estimator's `RunConfig` in which only rank 0 saves checkpoints and writes summaries.

    Args:
        config: A `RunConfig` to start from.
        **arguments: Those of `RunConfig`. They replace `config`'s.

    Returns:
        This rank's `RunConfig`.

    Raises:
        ValueError: There are several ranks, and no `model_dir`.

    Example:
        >>> run_config(model_dir="model", save_checkpoints_steps=100).save_checkpoints_steps
        100
    """
    config = tf.estimator.RunConfig(**arguments) if config is None else config.replace(**arguments)
    if get_rank_size() > 1 and config.model_dir is None:
        raise ValueError("run_config needs a model_dir that every rank can reach.")
    if get_rank_id() == 0:
        return config
    return config.replace(
        save_checkpoints_steps=None,
        save_checkpoints_secs=None,
        save_summary_steps=0,
        log_step_count_steps=None,
    )
