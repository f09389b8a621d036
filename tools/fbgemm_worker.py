"""Trains FBGEMM's tables for tools/fbgemm_contender.py, in an environment that has PyTorch.

Each line of its input is a request in JSON, and gets one line in answer. It ends with its input.
"""

from __future__ import annotations

import json
import os
import sys
import time
from typing import Any

import numpy as np
import torch
from fbgemm_gpu import split_embedding_configs as configs
from fbgemm_gpu import split_table_batched_embeddings_ops_common as common
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training


class Table:
    """`setup` has the fields of the contender's `Setup`. A bag is `bag` neighbouring keys."""

    def __init__(
        self, rows: int, dim: int, bag: int, learning_rate: float, epsilon: float, setup: Any
    ) -> None:
        self._bag, self._setup = bag, setup
        self._index_type = getattr(torch, f"int{setup['index_bits']}")
        self._direction = torch.linspace(-1, 1, dim)
        optimizers, precisions = configs.EmbOptimType, configs.SparseType
        self._module = training.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, dim, common.EmbeddingLocation.HOST, training.ComputeDevice.CPU)],
            feature_table_map=[0] * setup["features"],
            optimizer=(
                optimizers.EXACT_ROWWISE_ADAGRAD if setup["row_wise"] else optimizers.EXACT_ADAGRAD
            ),
            learning_rate=learning_rate,
            eps=epsilon,
            weights_precision=precisions.FP16 if setup["half"] else precisions.FP32,
            stochastic_rounding=setup["stochastic_rounding"],
            pooling_mode=common.PoolingMode.NONE if setup["no_bags"] else common.PoolingMode.SUM,
            bounds_check_mode=common.BoundsCheckMode.NONE,
            embedding_table_index_type=self._index_type,
            embedding_table_offset_type=self._index_type,
        )

    def run(self, path: str) -> list[float]:
        """Seconds for each step. The batches are put in FBGEMM's form before the clock starts."""
        torch.set_num_threads(self._setup["threads"])
        keys = torch.from_numpy(np.load(path)).to(self._index_type)
        batches = keys.reshape(len(keys), -1)
        offsets = torch.arange(0, batches.shape[1] + 1, self._bag, dtype=self._index_type)
        times = [time.perf_counter()]
        for indices in batches:
            rows = self._module(indices, offsets).view(-1, len(self._direction))
            loss = (rows * self._direction).sum()
            loss.backward()
            loss.item()
            times.append(time.perf_counter())
        return np.diff(times).tolist()

    def read(self, rows: list[int]) -> list[Any]:
        """Those rows, and their accumulators."""
        (weights,) = self._module.split_embedding_weights()
        ((accumulators,),) = self._module.split_optimizer_states()
        return [weights[rows].tolist(), accumulators[rows].reshape(len(rows), -1).tolist()]


def main() -> None:
    # Whatever a library prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)
    tables: dict[int, Table] = {}
    for line in sys.stdin:
        action, number, arguments = json.loads(line)
        answer = None
        if action == "make":
            tables[number] = Table(**arguments)
        elif action == "drop":
            del tables[number]
        else:
            answer = getattr(tables[number], action)(**arguments)
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
