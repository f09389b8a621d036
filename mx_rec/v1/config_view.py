"""`ConfigInitializer`: Rec SDK's view of the settings and the default graph."""

from __future__ import annotations

from typing import Any

from mx_rec.compat import tf
from mx_rec.config import arguments, settings
from mx_rec.constants.constants import EVAL_CHANNEL_ID, TRAIN_CHANNEL_ID
from mx_rec.v1.inputs import iterations
from mx_rec.v1.model import graph_model


class _OptimizerConfig:
    @property
    def optimizer_instance(self) -> tf.train.Optimizer | None:
        """One for each graph, since an optimizer keeps its graph alive."""
        return graph_model.of().optimizer_instance

    @optimizer_instance.setter
    def optimizer_instance(self, optimizer: tf.train.Optimizer | None) -> None:
        graph_model.of().optimizer_instance = optimizer


class _TrainParamsConfig:
    def get_initializer(self, is_training: bool) -> tf.Operation | None:
        # Programs ask once they have a session, which may be newer than the rewrite.
        iterations.check_open_sessions(graph_model.of().graph)
        return graph_model.of().inputs.initializers.get(bool(is_training))

    def get_target_batch(self, is_training: bool) -> Any:
        find = graph_model.of().inputs.target_batches.get(bool(is_training))
        return None if find is None else find()

    def get_training_mode_channel_id(self, is_training: bool) -> int | None:
        model = graph_model.of()
        modes = {group.is_train for group in model.groups} | model.inputs.mapped_modes
        if bool(is_training) not in modes:
            return None
        return TRAIN_CHANNEL_ID if is_training else EVAL_CHANNEL_ID

    @property
    def ascend_global_hashtable_collection(self) -> str:
        """The collection that new tables' variables join."""
        return settings.assigned.table_collection

    @ascend_global_hashtable_collection.setter
    def ascend_global_hashtable_collection(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"A collection's name must be a string, not {name!r}.")
        settings.assigned.table_collection = name


class ConfigInitializer:
    """Rec SDK's view of the settings and of the default graph. It holds nothing itself.

    Attributes:
        train_params_config: Has `get_initializer(is_training)`, `get_target_batch(is_training)` and
            `get_training_mode_channel_id(is_training)`, each None until there is something to give, and
            `ascend_global_hashtable_collection`, the collection that new tables' variables join.
        optimizer_config: Its `optimizer_instance` keeps what the program assigns, for each graph.
        use_dynamic_expansion, use_static: What `init` was given. `use_static` is `not use_dynamic`.

    Example:
        >>> ConfigInitializer.get_instance().use_static
        False
    """

    train_params_config = _TrainParamsConfig()

    @staticmethod
    def get_instance() -> ConfigInitializer:
        """The one view."""
        return _VIEW

    @property
    def use_dynamic_expansion(self) -> bool:
        return bool(settings.current().use_dynamic_expansion)

    @property
    def use_static(self) -> bool:
        return not settings.current().use_dynamic

    @property
    def if_load(self) -> bool:
        """For the program's own use: a restore needs no notice."""
        return settings.assigned.if_load

    @if_load.setter
    def if_load(self, value: bool) -> None:
        settings.assigned.if_load = arguments.flag("if_load", value)

    @property
    def optimizer_config(self) -> _OptimizerConfig:
        return _OptimizerConfig()


_VIEW = ConfigInitializer()
