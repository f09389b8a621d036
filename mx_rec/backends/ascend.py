"""Ascend: the card runs the stock ops, and the host keeps those that are flagged."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Callable, Iterator

from mx_rec.backends import npu, undoing
from mx_rec.backends.base import Backend, StagingOptions
from mx_rec.backends.mirrored_stager import MirroredStager
from mx_rec.backends.mirrored_swapper import MirroredSwapper
from mx_rec.backends.stock_kernels import StockKernels
from mx_rec.compat import devices, plugin, tf
from mx_rec.log import logger

__all__ = ["is_available", "run_config", "session_config"]

# What a step with host ops needs of the plug-in: each setting's field, its value, and the reason.
_FOR_HOST_OPS = {
    "iterations_per_loop": (
        "i",
        1,
        "the card would make several steps in one run, without the host",
    ),
    "mix_compile_mode": ("b", True, "a step can have no host op between the card's"),
    "enable_data_pre_proc": ("b", False, "batches would go straight to the card, past the host"),
}
_BRIDGE_DEFAULTS = {"iterations_per_loop": 1, "mix_compile_mode": False}
# The precision modes under which an op that only copies float32 keeps all its bits.
_KEEPS_FLOAT32 = {
    "precision_mode": (
        "must_keep_origin_dtype",
        "allow_fp32_to_fp16",
        "allow_fp32_to_bf16",
        "force_fp32",
        "cube_fp16in_fp32out",
    ),
    "precision_mode_v2": ("origin", "cube_fp16in_fp32out"),
}


class AscendBackend(Backend):
    """The plug-in takes its ops from those placed on the CPU, so a flag is all that parts them."""

    name = "ascend"
    is_clustered = True

    def __init__(self, static_shapes: bool, options: StagingOptions) -> None:
        super().__init__(devices.HOST, static_shapes)
        self.kernels = kernels = StockKernels(self)
        self.swapper: MirroredSwapper = MirroredSwapper(self, kernels)
        self.stager: MirroredStager = MirroredStager(self, self.swapper, options)
        self.swapper.keep_in_step = self.stager.keep_in_step
        self.swapper.on_update = self.stager.on_update

    @contextlib.contextmanager
    def host_scope(self) -> Iterator[None]:
        with super().host_scope(), npu.off_card(self.stager.built_for_host.add):
            yield

    @contextlib.contextmanager
    def device_scope(self) -> Iterator[None]:
        with super().device_scope(), devices.unflagged(plugin.STAYS_ON_HOST):
            yield

    @contextlib.contextmanager
    def joining_scope(self) -> Iterator[None]:
        with super().joining_scope(), devices.unflagged(plugin.STAYS_ON_HOST):
            yield

    def collectives(self) -> object | None:
        return npu.hccl_ops()

    def conditionally(
        self, condition: tf.Tensor, build: Callable[[], tf.Operation]
    ) -> tf.Operation:
        return undoing.unless(condition, build, spared=self.swapper.updated_variables)

    def on_session(self, session: tf.Session) -> None:
        options = devices.config_of(session).graph_options.rewrite_options
        entries = [entry for entry in options.custom_optimizers if entry.name == plugin.ENTRY]
        if not entries and self.stager.uses_channels:
            raise ValueError(
                f"This session has no {plugin.ENTRY}, and staged lookups work only on the card. Create "
                "it with config=mx_rec.backends.ascend.session_config(), or call init(backend='cpu')."
            )
        if not entries:
            logger.warning(
                "This session has no %s, so nothing runs on the card. Create it with "
                "config=mx_rec.backends.ascend.session_config().",
                plugin.ENTRY,
            )
        for entry in entries:
            self._check({**_BRIDGE_DEFAULTS, **_settings_of(entry)})
            self._check_precision(entry.parameter_map)
        if entries and options.remapping != options.OFF:
            logger.warning(
                "This session's remapping is on, and makes fused ops that the card lacks. Create it "
                "with config=mx_rec.backends.ascend.session_config()."
            )

    def _check_precision(self, given: Any) -> None:
        if not self.swapper.packed_tables:
            return
        modes = {n: given[n].s.decode(errors="replace") for n in _KEEPS_FLOAT32 if n in given}
        causes = [f"{n}={m!r}" for n, m in modes.items() if m and m not in _KEEPS_FLOAT32[n]]
        if not any(modes.values()) and "graph_run_mode" in given and not given["graph_run_mode"].i:
            causes.append("graph_run_mode=0, which by default forces float16,")
        if causes:
            raise ValueError(
                f"Table '{min(self.swapper.packed_tables)}' keeps two 16-bit values in each float32 "
                f"of its cache, and with {causes[0]} the card may round those. Set precision_mode "
                "to 'must_keep_origin_dtype' or 'allow_fp32_to_fp16', or give the table "
                "value_dtype=tf.float32."
            )

    def _check(self, settings: dict[str, Any]) -> None:
        causes = [
            f"Table '{name}' swaps in the step, because it {reason}."
            for name, reason in self.stager.in_step.items()
        ]
        causes += [
            f"The step needs '{op.name}' ({op.type}), which runs on the host."
            for op in self.stager.host_ops()[:3]
        ]
        if settings.get("enable_data_pre_proc") and not settings["mix_compile_mode"]:
            causes += [
                f"Lookup '{lookup}' reads table '{name}' on the host: give the session that evaluates "
                "a GraphModifierHook too, and keys that can move into their dataset."
                for lookup, name in list(self.stager.host_reads.items())[:3]
            ]
        for name, (_, wanted, reason) in _FOR_HOST_OPS.items():
            if causes and settings.get(name, wanted) != wanted:
                raise ValueError(
                    f"This graph cannot run on Ascend with {name}={settings[name]!r}: {reason}. "
                    f"{' '.join(causes)} See docs/staged-swaps.md, or set it to {wanted}, as "
                    "session_config() and run_config() in mx_rec.backends.ascend do by default."
                )


def is_available() -> bool:
    """Tells whether Huawei's plug-in is installed or the card is emulated. "auto" then chooses Ascend.

    Example:
        >>> is_available()  # With neither.
        False
    """
    return npu.installed() is not None


def session_config(config: tf.ConfigProto | None = None) -> tf.ConfigProto:
    """Makes a session's config that offloads to the card, by default in mixed mode, as any table allows.

    Args:
        config: One to start from. It is copied, and its settings are kept. If they ask for a whole
            step on the card, so do the defaults. See docs/accelerators.md#ascend.

    Returns:
        A `ConfigProto` with an `NpuOptimizer` entry, and with remapping and memory optimization off.

    Raises:
        TypeError: `config` is no `ConfigProto`.

    Example:
        >>> options = session_config().graph_options.rewrite_options
        >>> options.custom_optimizers[0].parameter_map["mix_compile_mode"].b
        True
    """
    if is_available():
        npu.enable()
    result = _without_fusions(config)
    options = result.graph_options.rewrite_options
    entries = [entry for entry in options.custom_optimizers if entry.name == plugin.ENTRY]
    for entry in entries or [options.custom_optimizers.add(name=plugin.ENTRY)]:
        for name, value in _completed(_settings_of(entry)).items():
            setattr(entry.parameter_map[name], _FOR_HOST_OPS[name][0], value)
        if "use_off_line" not in entry.parameter_map:
            entry.parameter_map["use_off_line"].b = True
    return result


def run_config(**arguments: Any) -> Any:
    """Does for `NPUEstimator` what `session_config` does for a session.

    Args:
        **arguments: For `NPURunConfig`, such as `model_dir` and `session_config`.

    Returns:
        An `NPURunConfig` with these arguments, and with `session_config`'s defaults.

    Raises:
        ImportError: Huawei's plug-in is not installed.

    Example:
        >>> run_config(model_dir="model", iterations_per_loop=10)
        Traceback (most recent call last):
        ImportError: The Ascend backend needs npu_bridge ...
    """
    config = _without_fusions(arguments.get("session_config"))
    npu.enable()
    make = npu.load("estimator.npu.npu_config").NPURunConfig
    return make(**{**_completed(arguments), "session_config": config})


def _without_fusions(config: tf.ConfigProto | None) -> tf.ConfigProto:
    if config is not None and not isinstance(config, tf.ConfigProto):
        raise TypeError(f"Expected a tf.compat.v1.ConfigProto, not {config!r}.")
    result = tf.ConfigProto() if config is None else copy.deepcopy(config)
    options = result.graph_options.rewrite_options
    options.remapping, options.memory_optimization = options.OFF, options.NO_MEM_OPT
    return result


def _settings_of(entry: Any) -> dict[str, Any]:
    given = entry.parameter_map
    fields = {name: field for name, (field, _, _) in _FOR_HOST_OPS.items() if name in given}
    return {name: getattr(given[name], field) for name, field in fields.items()}


def _completed(given: dict[str, Any]) -> dict[str, Any]:
    mixed = {name: value for name, (_, value, _) in _FOR_HOST_OPS.items()}
    if all(given.get(name, value) == value for name, value in mixed.items()):
        return {**mixed, **given}
    return {**_BRIDGE_DEFAULTS, "enable_data_pre_proc": True, **given}
