"""The Ascend path, on the emulated card. Nothing here has run on a real one."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mx_rec.backends import ascend, npu
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.util.initialize import init
from tests.support.models import Model, loss_of, make_table, zipf_batches
from tests.support.reference import OPTIMIZERS, ReferenceTable


def _npu_settings(config):
    (entry,) = config.graph_options.rewrite_options.custom_optimizers
    assert entry.name == "NpuOptimizer"
    values = entry.parameter_map.items()
    return {name: getattr(value, value.WhichOneof("value")) for name, value in values}


def _config_with(**settings):
    config = tf.ConfigProto(inter_op_parallelism_threads=3)
    entry = config.graph_options.rewrite_options.custom_optimizers.add(name="NpuOptimizer")
    for name, value in settings.items():
        setattr(entry.parameter_map[name], {bool: "b", int: "i", bytes: "s"}[type(value)], value)
    return config


@pytest.mark.releases
def test_session_config():
    mixed = {
        "mix_compile_mode": True,
        "enable_data_pre_proc": False,
        "iterations_per_loop": 1,
        "use_off_line": True,
    }
    config = ascend.session_config()
    assert _npu_settings(config) == mixed
    options = config.graph_options.rewrite_options
    assert (options.remapping, options.memory_optimization) == (options.OFF, options.NO_MEM_OPT)

    own = _config_with(precision_mode=b"force_fp32")
    config = ascend.session_config(own)
    assert _npu_settings(config) == {**mixed, "precision_mode": b"force_fp32"}
    assert config.inter_op_parallelism_threads == 3
    assert own == _config_with(precision_mode=b"force_fp32")
    assert ascend.session_config(config) == config
    with pytest.raises(TypeError, match="ConfigProto"):
        ascend.session_config({})


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("iterations_per_loop", 10, "several steps in one run"),
        ("mix_compile_mode", False, "no host op"),
        ("enable_data_pre_proc", True, "past the host"),
    ],
)
def test_settings_that_cannot_be_served_are_refused_up_front(card, name, value, reason):
    config, message = _config_with(**{"mix_compile_mode": True, name: value}), f"{name}=.*{reason}"
    model = Model()
    with pytest.raises(ValueError, match=f"{message}.*'items' swaps in the step"):
        tf.train.MonitoredTrainingSession(hooks=[GraphModifierHook()], config=config)
    assert model.table.size() == 0


def test_several_steps_a_run_bring_the_defaults_of_a_whole_step(card):
    options = ascend.session_config(_config_with(iterations_per_loop=10)).graph_options
    given = options.rewrite_options.custom_optimizers[0].parameter_map
    assert given["iterations_per_loop"].i == 10 and given["enable_data_pre_proc"].b
    assert not given["mix_compile_mode"].b


@pytest.mark.releases
@pytest.mark.parametrize("offloads", [True, False])
def test_training_under_the_hook(card, caplog, offloads):
    model, batches = Model(make_table(tier="ddr")), zipf_batches(10)
    reference = ReferenceTable(model.table)
    config = ascend.session_config() if offloads else None
    with tf.train.MonitoredTrainingSession(hooks=[GraphModifierHook()], config=config) as session:
        assert_allclose(model.train(session, batches), list(map(reference.train, batches)), 1e-4)
    assert ("nothing runs on the card" in caplog.text) != offloads


@pytest.mark.releases
@pytest.mark.estimator
@pytest.mark.parametrize("is_whole", [False, True])
def test_npu_estimator(card, is_whole):
    batches, references = zipf_batches(10), []

    def model_fn(features, mode):
        is_train = mode == tf.estimator.ModeKeys.TRAIN
        table = make_table(tier="ddr")
        references.append(ReferenceTable(table))
        loss = loss_of(sparse_lookup(table, features, send_count=32, is_train=is_train))
        step = tf.train.get_global_step()
        train_op = OPTIMIZERS["adagrad"][0]().minimize(loss, step) if is_train else None
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def input_fn():
        return tf.data.Dataset.from_tensor_slices(batches)

    init(backend="ascend", use_dynamic=False)
    make = npu.load("estimator.npu.npu_estimator").NPUEstimator
    by_default = npu.load("estimator.npu.npu_config").NPURunConfig
    estimator = make(model_fn, "model", by_default() if is_whole else ascend.run_config())
    estimator.train(input_fn, [GraphModifierHook()])
    loss = estimator.evaluate(input_fn, steps=1, hooks=[GraphModifierHook()] * is_whole)["loss"]
    for keys in batches:
        references[0].train(keys)
    assert_allclose(loss, np.sum((references[0].read(batches[0]) - 1) ** 2) / 2, rtol=1e-4)


def test_npu_device_is_asked_to_load_its_passes(plugin_folder):
    assert npu.hccl_ops() is None
    package = plugin_folder / "npu_device"
    (package / "compat/v1/hccl").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "compat/v1/hccl/hccl_ops.py").touch()
    (package / "compat/__init__.py").write_text("calls = []\ndef enable_v1(): calls.append(1)")
    importlib.invalidate_caches()
    assert make_table().backend.name == "ascend"
    ascend.session_config()
    assert importlib.import_module("npu_device.compat").calls == [1]
    assert npu.hccl_ops() is importlib.import_module("npu_device.compat.v1.hccl.hccl_ops")


def test_a_plug_in_that_is_missing_or_broken(plugin_folder):
    init(backend="ascend")
    with pytest.raises(ImportError, match="neither is installed"):
        make_table()
    (plugin_folder / "npu_bridge.py").write_text("raise OSError('libge_runner.so: no such file')")
    importlib.invalidate_caches()
    init()
    with pytest.raises(ImportError, match=r"libge_runner.*set_env"):
        make_table()
    init(backend="cpu")
    assert make_table().backend.name == "cpu"
