"""`NPURunConfig`, and the groups of settings that it takes."""

from __future__ import annotations

import copy
import enum
from dataclasses import dataclass
from typing import Any

from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.runner.plugin.absent import for_the_card, from_estimator
from mx_rec.runner.plugin.npu_device import SessionConfigBuilder

_RunConfig: Any = from_estimator("RunConfig")

# Settings of the card's compiler, memory, debugging and collectives.
_FOR_THE_CARD = frozenset(
    """
    HCCL_algorithm ac_parallel_enable aicore_num all_tensor_not_empty aoe_config_file aoe_mode
    auto_multistream_parallel_mode buffer_optimize compile_dynamic_mode compress_weight_conf
    customize_dtypes debug_dir deterministic device_type distribute_config dynamic_graph_execute_mode
    dynamic_input dynamic_inputs_shape_range enable_compress_weight enable_exception_dump
    enable_reduce_precision enable_scope_fusion_passes enable_small_channel event_sync_timeout
    export_compile_stat external_weight frozen_variable fusion_switch_file
    graph_max_parallel_model_num graph_memory_max_size graph_run_mode hccl_timeout hcom_multi_mode
    hcom_parallel input_batch_cpy input_fusion_size insert_op_file is_tailing_optimization
    jit_compile local_device_list local_rank_id modify_mixlist oo_constant_folding oo_level
    op_compiler_cache_dir op_compiler_cache_mode op_debug_config op_debug_level op_execute_timeout
    op_precision_mode op_select_implmode op_wait_timeout optimization_switch optypelist_for_implmode
    precision_mode precision_mode_v2 quant_dumpable session_device_id shape_generalization_mode
    soc_config stream_max_parallel_num stream_sync_timeout topo_sorting_mode variable_format_optimize
    variable_memory_max_size work_path
    """.split()  # noqa: SIM905
)


@dataclass
class ProfilingConfig:
    enable_profiling: bool = False
    profiling_options: Any = None


@dataclass
class MemoryConfig:
    atomic_clean_policy: int = 0
    static_memory_policy: int = 0
    memory_optimization_policy: Any = None
    variable_use_1g_huge_page: int = 0


@dataclass
class DumpConfig:
    enable_dump: bool = False
    dump_path: Any = None
    dump_step: Any = None
    dump_mode: str = "output"
    enable_dump_debug: bool = False
    dump_debug_mode: str = "all"
    dump_data: str = "tensor"
    dump_layer: Any = None


@dataclass
class DynamicInputConfig:
    input_shape: Any = None
    dynamic_dims: Any = None
    dynamic_node_type: Any = None
    compile_hybrid_mode: Any = None


@dataclass
class GraphMemoryOptimizeConfig:
    recompute: Any = None
    graph_slice: Any = None


@dataclass
class ExperimentalConfig:
    logical_device_cluster_deploy_mode: Any = None
    logical_device_id: Any = None
    model_deploy_mode: Any = None
    model_deploy_devicelist: Any = None
    graph_memory_optimize_config: Any = None
    enable_graph_parallel: Any = None
    graph_parallel_option_path: Any = None
    graph_compiler_cache_dir: Any = None
    resource_config_path: Any = None
    accelerate_train_mode: Any = None


class NpuExecutePlacement(enum.Enum):
    ALL = "all"
    CUBE = "cube"
    VECTOR = "vector"
    TAISHAN = "taishan"
    DVPP = "dvpp"
    HOST = "host"


_GROUPS = {
    "profiling_config": ProfilingConfig,
    "memory_config": MemoryConfig,
    "dump_config": DumpConfig,
    "dynamic_input_config": DynamicInputConfig,
    "experimental_config": ExperimentalConfig,
}


class NPURunConfig(_RunConfig):
    """A `RunConfig` with the card's settings, which `NPUEstimator` puts in its session's config."""

    def __init__(
        self,
        iterations_per_loop: int = 1,
        profiling_config: ProfilingConfig | None = None,
        model_dir: Any = None,
        tf_random_seed: int | None = None,
        save_summary_steps: int | None = 0,
        save_checkpoints_steps: int | None = None,
        save_checkpoints_secs: float | None = None,
        session_config: tf.ConfigProto | None = None,
        keep_checkpoint_max: int | None = 5,
        keep_checkpoint_every_n_hours: float = 10000,
        log_step_count_steps: int | None = 100,
        distribute: Any = None,
        enable_data_pre_proc: bool = True,
        *,
        mix_compile_mode: bool = False,
        horovod_mode: bool = False,
        variable_placement: str = "Device",
        train_distribute: Any = None,
        eval_distribute: Any = None,
        **for_card: Any,
    ) -> None:
        self.iterations_per_loop = arguments.integer("iterations_per_loop", iterations_per_loop, 1)
        if not isinstance(mix_compile_mode, bool):
            raise TypeError(f"mix_compile_mode must be True or False, not {mix_compile_mode!r}.")
        if mix_compile_mode and iterations_per_loop != 1:
            raise ValueError("With mix_compile_mode=True, iterations_per_loop must be 1.")
        if distribute is not None:
            raise ValueError("NPURunConfig's distribute needs Huawei's plug-in. Use mpiexec.")
        self.mix_compile_mode = mix_compile_mode
        self.enable_data_pre_proc = arguments.flag("enable_data_pre_proc", enable_data_pre_proc)
        self.horovod_mode = arguments.flag("horovod_mode", horovod_mode)
        self.variable_placement = arguments.choice(
            "variable_placement", variable_placement, ("Device", "Host")
        )
        self.for_card = _flattened({**for_card, "profiling_config": profiling_config})
        if save_checkpoints_steps is None and save_checkpoints_secs is None:
            save_checkpoints_steps = 100
        super().__init__(
            model_dir=model_dir,
            tf_random_seed=tf_random_seed,
            save_summary_steps=save_summary_steps,
            save_checkpoints_steps=save_checkpoints_steps,
            save_checkpoints_secs=save_checkpoints_secs,
            session_config=session_config,
            keep_checkpoint_max=keep_checkpoint_max,
            keep_checkpoint_every_n_hours=keep_checkpoint_every_n_hours,
            log_step_count_steps=log_step_count_steps,
            train_distribute=train_distribute,
            eval_distribute=eval_distribute,
        )


def _flattened(given: dict[str, Any]) -> dict[str, Any]:
    unknown = sorted(set(given) - _FOR_THE_CARD - set(_GROUPS))
    if unknown:
        raise TypeError(f"NPURunConfig got an unexpected keyword argument {unknown[0]!r}.")
    given = {name: value for name, value in given.items() if value is not None}
    settings: dict[str, Any] = {}
    for name, value in given.items():
        if name in _GROUPS and not isinstance(value, _GROUPS[name]):
            raise ValueError(f"{name} must be a {_GROUPS[name].__name__}, not {value!r}.")
        settings.update(vars(value) if name in _GROUPS else {name: value})
    if not isinstance(settings.get("jit_compile", ""), str):
        raise TypeError(
            f"jit_compile must be 'auto', 'true' or 'false', not {given['jit_compile']!r}."
        )
    for_the_card("NPURunConfig", given)
    return settings


def with_entry(config: NPURunConfig) -> NPURunConfig:
    """A copy whose session's config has the card's settings in an `NpuOptimizer` entry."""
    # That turns remapping off, which the real one leaves out of its list of optimizers.
    builder = SessionConfigBuilder(copy.deepcopy(config.session_config))
    own = ("iterations_per_loop", "mix_compile_mode", "enable_data_pre_proc", "variable_placement")
    for name, value in {**config.for_card, **{name: getattr(config, name) for name in own}}.items():
        if isinstance(value, bool):
            builder.parameter_map[name].b = value
        elif isinstance(value, int):
            builder.parameter_map[name].i = value
        elif isinstance(value, (str, bytes)):
            builder.parameter_map[name].s = tf.compat.as_bytes(value)
    return config.replace(session_config=builder.session_config)
