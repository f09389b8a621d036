"""Times a step with a tenth of the keys cached against one with all cached, staged and in the step.

The keys are the standard benchmark's. A second CPU device plays the accelerator, and a fixed wait
between the lookup and its gradient plays the dense model, which leaves the CPU to the planner.
`make bench ARGS="--device ..."` has these tables on any device, with no wait, beside a dense variable.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import tempfile
import time
from typing import Any, Callable

import numpy as np

from mx_rec.compat import tf
from tools import contenders, workload
from tools.contenders import Device, Embedding, Model, Ours, Trainer

DIM = 16
SWAPS = {"staged": "staged", "in_step": "in the step"}


def makers(
    device: Device, keys: np.ndarray, dim: int, model: Model, ssd_path: str | None = None
) -> dict[tuple[str, str], Callable[[], Trainer]]:
    """By the kind of swap and the tier. Those with a tier have a tenth of the keys cached."""
    total = len(np.unique(keys)) + 1  # The warm-up has a key of its own.
    tenth = max(total // 10, max(len(np.unique(k)) for k in keys))
    tiers: dict[str, dict[str, Any]] = {
        "all cached": {"cached": total},
        "DDR": {"cached": tenth, "host": total},
    }
    if ssd_path is not None:
        on_disk = {"ssd_vocabulary_size": total, "ssd_data_path": ssd_path}
        tiers["SSD"] = {"cached": tenth, "host": total // 10, **on_disk}

    def trainer(swap: str, tier: str) -> Trainer:
        settings = {**device.settings, "swap": swap}
        make = functools.partial(Ours, dim, settings=settings, **tiers[tier])
        return Trainer(make, model, "adagrad", keys.shape[1:], device)

    return {(s, tier): functools.partial(trainer, s, tier) for s in SWAPS for tier in tiers}


def _waiting(seconds: float) -> Model:
    def wait(number: np.ndarray) -> np.float32:
        time.sleep(seconds)
        return np.float32(1)

    def model(embedding: Embedding, keys: tf.Tensor) -> tf.Tensor:
        rows = embedding.lookup(keys)
        scale = tf.numpy_function(wait, [tf.stop_gradient(rows[0, 0, 0])], tf.float32)
        return tf.reduce_sum(rows) * tf.stop_gradient(tf.reshape(scale, []))

    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wait-ms", type=float, default=20, help="the device's time for the model")
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--directory", help="where to put the SSD tier")
    options = parser.parse_args()
    tf.disable_eager_execution()
    contenders.quieten()
    keys, model = workload.batches(options.batches), _waiting(options.wait_ms / 1000)
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        cases = makers(Device("CPU:1"), keys, DIM, model, directory)
        trainers = {case: make() for case, make in cases.items()}
        rounds = [
            {case: 1000 * trainer.run(keys).mean() for case, trainer in trainers.items()}
            for _ in range(1 + options.rounds)
        ][1:]
        print(
            f"{len(np.unique(keys))} keys, a wait of {options.wait_ms:g} ms, {workload.hardware()}"
        )
        bits = set()
        for (swap, tier), trainer in trainers.items():
            assert isinstance(trainer.embedding, Ours)
            own, cached = ([each[swap, name] for each in rounds] for name in (tier, "all cached"))
            ratio, stats = workload.ratio(own, cached), trainer.embedding.tables[0].stats()
            misses = [stats[name] // stats["steps"] for name in ("ddr_hits", "ssd_hits")]
            print(
                f"{swap:8} {tier:10} {statistics.median(own):6.1f} ms  {ratio['median']:.2f}x "
                f"({ratio['low']:.2f} to {ratio['high']:.2f})  from DDR and SSD a step: {misses}"
            )
            bits.add(trainer.read(keys[0, :64]).tobytes())
            trainer.close()
        if len(bits) != 1:
            raise SystemExit("The cases did not train to the same bits.")


if __name__ == "__main__":
    main()
