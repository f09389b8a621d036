"""The Ascend path, against a stand-in for npu_bridge. Nothing here has run on a card."""

import importlib
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mx_rec.backends import ascend, npu
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.util.initialize import init
from tests.backends.conftest import STAND_IN
from tests.backends.programs import build_program
from tests.support.models import Model, loss_of, make_table, zipf_batches
from tests.support.reference import OPTIMIZERS, ReferenceTable


def _is_marked(op):
    attributes = op.node_def.attr
    return "_without_npu_compile" in attributes and attributes["_without_npu_compile"].b


def _kept_on_host(graph):
    """The marked ops, and those that a ref, resource or string edge ties to one."""

    def ties(tensor):
        return tensor.dtype != tensor.dtype.base_dtype or tensor.dtype in (tf.resource, tf.string)

    kept, stack = set(), [op for op in graph.get_operations() if _is_marked(op)]
    while stack:
        op = stack.pop()
        if op not in kept:
            kept.add(op)
            stack += [tensor.op for tensor in op.inputs if ties(tensor)]
            stack += [user for tensor in op.outputs if ties(tensor) for user in tensor.consumers()]
    return kept


@pytest.mark.parametrize("use_dynamic", [True, False])
def test_host_ops_are_marked_and_drag_no_table_off_the_card(npu_bridge, graph, use_dynamic):
    init(use_dynamic=use_dynamic)
    program = build_program()
    tf.train.Saver()
    assert program.tables[0].backend.name == "ascend"
    ours = [op for op in graph.get_operations() if op.type.startswith(("MxRec", "Mutex"))]
    assert len(ours) > 30
    assert not [op.name for op in ours if not _is_marked(op)]
    kept = _kept_on_host(graph)
    assert not program.planes & {op.name for op in kept}
    assert not [op.name for op in kept if op.type in ("ScatterUpdate", "UnsortedSegmentSum")]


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
        ("mix_compile_mode", False, "host ops"),
        ("enable_data_pre_proc", True, "needs their keys"),
    ],
)
def test_settings_that_cannot_be_served_are_refused_up_front(npu_bridge, name, value, reason):
    config, message = _config_with(**{"mix_compile_mode": True, name: value}), f"{name}=.*{reason}"
    with pytest.raises(ValueError, match=message):
        ascend.session_config(config)
    with pytest.raises(ValueError, match=message):
        ascend.run_config(**{name: value})
    model = Model()
    with pytest.raises(ValueError, match=message):
        tf.train.MonitoredTrainingSession(hooks=[GraphModifierHook()], config=config)
    assert model.table.size() == 0


@pytest.mark.parametrize("offloads", [True, False])
def test_training_under_the_hook(npu_bridge, caplog, offloads):
    model, batches = Model(make_table(tier="ddr")), zipf_batches(10)
    reference = ReferenceTable(model.table)
    config = ascend.session_config() if offloads else None
    with tf.train.MonitoredTrainingSession(hooks=[GraphModifierHook()], config=config) as session:
        assert_allclose(model.train(session, batches), list(map(reference.train, batches)), 1e-4)
    assert ("nothing runs on the card" in caplog.text) != offloads


@pytest.mark.estimator
def test_npu_estimator(npu_bridge):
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
    by_default = make(model_fn, "refused", npu.load("estimator.npu.npu_config").NPURunConfig())
    with pytest.raises(ValueError, match="mix_compile_mode=False"):
        by_default.train(input_fn, [GraphModifierHook()])

    estimator = make(model_fn, config=ascend.run_config(model_dir="model"))
    loss = estimator.train(input_fn, [GraphModifierHook()]).evaluate(input_fn, steps=1)["loss"]
    for keys in batches:
        references[0].train(keys)
    assert_allclose(loss, np.sum((references[0].read(batches[0]) - 1) ** 2) / 2, rtol=1e-4)


def test_npu_device_serves_in_place_of_npu_bridge(tmp_path, monkeypatch, forget_plugins):
    assert npu.hccl_ops() is None
    shutil.copytree(STAND_IN / "npu_bridge", tmp_path / "npu_device/compat/v1")
    monkeypatch.syspath_prepend(tmp_path)
    assert make_table().backend.name == "ascend"
    assert npu.hccl_ops() is importlib.import_module("npu_device.compat.v1.hccl.hccl_ops")


def test_a_plug_in_that_is_missing_or_broken(tmp_path, monkeypatch, forget_plugins):
    init(backend="ascend")
    with pytest.raises(ImportError, match="neither is installed"):
        make_table()
    (tmp_path / "npu_bridge.py").write_text("raise OSError('libge_runner.so: no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    init()
    with pytest.raises(ImportError, match=r"libge_runner.*set_env"):
        make_table()
    init(backend="cpu")
    assert make_table().backend.name == "cpu"
