"""An Estimator whose `model_fn` converts each graph that it builds. An export takes no hook."""

from __future__ import annotations

import os
from typing import Any

from mx_rec.compat import built_models, inspection, tf
from mx_rec.compat.warm_starts import RunningEstimator, Settings
from mx_rec.config.conversion import ConversionOptions
from mx_rec.files import path_of
from mx_rec.graph.converting import checkpoints
from mx_rec.graph.converting.hook import ConvertHook, convert_graph
from mx_rec.graph.converting.planning import Circumstances, Conversion
from mx_rec.graph.converting.uses import VARIABLES, behind
from mx_rec.graph.walk import Op
from mx_rec.log import logger
from mx_rec.native.checkpoint_ops import entry_name
from mx_rec.v1.model import graph_model
from mx_rec.v1.saving import warm_requests

_HOOKS = {"train": "training_hooks", "eval": "evaluation_hooks", "infer": "prediction_hooks"}


def converted(estimator: Any, options: ConversionOptions, model_dir: Any, dump_graph: bool) -> Any:
    config = estimator.config
    if config.train_distribute or config.eval_distribute or config.num_worker_replicas > 1:
        raise ValueError(
            "convert cannot take an Estimator that has a tf.distribute strategy or several workers, "
            "each of which would have tables of its own. Drop them from its RunConfig and TF_CONFIG."
        )
    model_fn = _ModelFn(estimator, options, dump_graph)
    made = built_models.estimator_like(estimator, model_fn, _directory(estimator, model_dir))
    made.conversion_report, model_fn.estimator = None, made
    return made


def _directory(estimator: Any, given: Any) -> str:
    """Training writes over the checkpoint that it restored, so it gets a duplicate of the old one."""
    if given is not None and not isinstance(given, (str, os.PathLike)):
        raise TypeError(f"model_dir must be a path, not {given!r}.")
    own = estimator.model_dir
    latest, inner = estimator.latest_checkpoint(), os.path.join(own, "converted")
    if given is not None:
        chosen = os.fspath(given)
    elif tf.train.latest_checkpoint(inner) or (latest and not _has_tables(latest)):
        chosen = inner
    else:
        return own
    resumed = tf.train.latest_checkpoint(chosen)
    if latest and resumed and _time_of(latest) > _time_of(resumed):
        if not _has_tables(resumed) and _step_of(latest) > _step_of(resumed):
            resumed = None  # It is only the duplicate of an earlier one.
        else:
            logger.warning(
                "The converted model resumes from '%s', though '%s' is newer. To start from that, "
                "give convert an empty model_dir.",
                resumed,
                latest,
            )
    if latest and not resumed:
        try:
            checkpoints.duplicate([latest], path_of(chosen))
        except OSError as error:
            raise OSError(
                f"convert cannot write to '{chosen}': {error}. Give it another model_dir."
            ) from error
    if resumed or latest:
        logger.info(
            "The converted model is in '%s', and starts from '%s'.", chosen, resumed or latest
        )
    return chosen


def _time_of(prefix: str) -> float:
    return path_of(f"{prefix}.index").stat().st_mtime


def _has_tables(prefix: str) -> bool:
    return any(name.endswith(entry_name("")) for name in checkpoints.names_in(prefix))


def _step_of(prefix: str) -> int:
    name = tf.GraphKeys.GLOBAL_STEP
    return int(tf.train.load_variable(prefix, name)) if name in checkpoints.names_in(prefix) else 0


class _ModelFn:
    estimator: Any  # The one that calls it.

    def __init__(self, original: Any, options: ConversionOptions, dump_graph: bool) -> None:
        self._model_fn: Any = built_models.model_fn_of(original)
        self._warm_start = RunningEstimator(original, False).settings
        if isinstance(self._model_fn, _ModelFn):
            self._model_fn, self._warm_start = self._model_fn._model_fn, self._model_fn._warm_start
        self._options, self._dump_graph = options, dump_graph
        self._stayed: dict[str, str] = {}

    def __call__(self, features: Any, labels: Any, mode: str, params: Any, config: Any) -> Any:
        running = RunningEstimator(self.estimator, False)
        running.settings = self._warm_start
        spec = built_models.call_model_fn(
            self._model_fn, features, labels=labels, mode=mode, params=params, config=config
        )
        if not hasattr(spec, "export_outputs"):
            return spec  # The Estimator says what is wrong with it.
        spec, fetched = _with_fetches(spec)
        given = built_models.checkpoint_path_given()
        checkpoint = given or self.estimator.latest_checkpoint()
        # The tables' warm starts are those of their variables, and not found by their own names.
        settings, running.settings = running.settings, None
        known = Circumstances(
            checkpoint,
            fetched,
            spec.scaffold,
            warm_start=None if checkpoint or not settings else Settings(*settings),
            only_reads=mode != "train",
            stayed=self._stayed,
        )
        done = convert_graph(tf.get_default_graph(), self._options, known)
        running.settings = settings and _without(settings, done)
        self.estimator.conversion_report = done.report
        if mode == "train":
            stayed = [each for each in done.report.variables if each.stays_because]
            self._stayed = {each.name: str(each.stays_because) for each in stayed}
        hook = ConvertHook(**vars(self._options), dump_graph=self._dump_graph)
        hooks = (*(getattr(spec, _HOOKS[mode]) or ()), hook)
        return spec._replace(**{_HOOKS[mode]: hooks})


def _with_fetches(spec: Any) -> tuple[Any, set[Op]]:
    """Also gives the ops that the Estimator will run. Each can have its input replaced."""
    fetched = set()

    def note(value: Any) -> Any:
        if isinstance(value, inspection.TENSOR_OR_VARIABLE):
            op = behind(value) if isinstance(value, tf.Tensor) else value.op
            is_big = op.type in VARIABLES and value.shape.ndims != 0
            value = tf.identity(value) if is_big or value.op.type == "ResourceGather" else value
        fetched.add(getattr(value, "op", value))
        return value

    outputs = spec.export_outputs and {
        name: built_models.map_export_output(output, note)
        for name, output in spec.export_outputs.items()
    }
    predictions = tf.nest.map_structure(note, spec.predictions)
    tf.nest.map_structure(note, [spec.loss, spec.train_op, spec.eval_metric_ops])
    return spec._replace(predictions=predictions, export_outputs=outputs), fetched


def _without(settings: Settings, done: Conversion) -> Settings:
    """For TensorFlow, which refuses a new name that it has not used."""
    if not done.replacements:
        return settings
    fields = [uses for each in done.replacements for uses in each.candidate.fields]
    gone = {built_models.saved_as(uses.variable).name for uses in fields}
    tables = [graph_model.of().tables[each.table] for each in done.replacements]
    left = warm_requests.settings_without(Settings(*settings), tables)

    def kept(renames: Any) -> Any:
        if isinstance(renames, list):
            return list(map(kept, renames))
        return {name: there for name, there in renames.items() if name not in gone}

    return left._replace(var_name_to_prev_var_name=kept(left.var_name_to_prev_var_name))
