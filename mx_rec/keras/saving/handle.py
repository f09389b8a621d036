"""The variable through which a table's ops find it, and through which TensorFlow saves it.

Every export keeps the variables that its functions read, and some keep nothing else.
"""

from __future__ import annotations

import dataclasses
import json
import weakref
from typing import Any

from mx_rec.backends.base import TableShard
from mx_rec.compat import graphs, tf, trackables
from mx_rec.config.table import RecordLayout, TableConfig
from mx_rec.embedding import exports
from mx_rec.embedding.strategy import ShardingStrategy
from mx_rec.native import engine


class HandleVariable(trackables.SelfSavingVariable):
    """Holds a table's handle number, and keeps the table open.

    `opened` is the engine's `TableHandle`. A table that an export serves has no `sharding`.
    """

    def __init__(
        self,
        config: TableConfig,
        opened: Any,
        sharding: ShardingStrategy | None = None,
        exported: exports.ExportedTable | None = None,
    ) -> None:
        with tf.init_scope(), tf.device("CPU:0"):
            number = tf.constant(opened.number, tf.int64)
            super().__init__(number, trainable=False, name=f"{config.name}/handle")
        self.config, self.opened, self.sharding = config, opened, sharding
        self.exported = exported or _exported(config)

    def read(self) -> tf.Tensor:
        """The handle, for the ops of the function that is being traced. `freeze` finds its tag."""
        with tf.device("CPU:0"):
            number = self.value()
        if not tf.executing_eagerly():
            graphs.set_text(number.op, exports.ATTRIBUTE, self.exported.label)
        return number

    def shard(self) -> TableShard:
        return TableShard(self.config, self.value(), ())

    def describe(self) -> str:
        return json.dumps(dataclasses.asdict(self.exported))

    @classmethod
    def from_description(cls, description: str) -> HandleVariable:
        exported = exports.parse(description)
        config = TableConfig(
            exported.name,
            int(exported.label),
            RecordLayout.of(exported.dim, dtype=exports.value_dtype_in(exported.options)),
            key_dtype=exported.key_dtype,
            is_save=exported.is_save,
        )
        opened = engine.TableResource(exported.options_of_a_copy()).open()
        loaded = cls(config, opened, exported=exported)
        # A signature may outlive its model, and keeps only this tensor. An attribute would leak.
        weakref.finalize(loaded.handle, lambda kept: None, opened)
        return loaded

    def check_exportable(self) -> None:
        if self.config.ranks > 1:
            raise ValueError(
                f"Table '{self.config.name}' is spread over {self.config.ranks} ranks, and an export "
                "needs it whole. Save a tf.train.Checkpoint, and restore and export that in one "
                "process."
            )
        engine.check_may_save(self.opened.number)

    def refuse_async_save(self) -> None:
        raise ValueError(
            f"Table '{self.config.name}' cannot be saved while training goes on, as it has no copy. "
            "Turn enable_async off. incremental_saves makes a save shorter."
        )


def _exported(config: TableConfig) -> exports.ExportedTable:
    served = dataclasses.replace(config, read_only=True, rank=0, ranks=1)
    return exports.ExportedTable(
        str(config.id), config.name, config.dim, config.key_dtype, config.is_save, served.text()
    )
