"""Keras's checkpoints and exports on ram:// and S3."""

import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec import files
from tests.keras.conftest import HAS_KERAS_LAYER, graph  # noqa: F401
from tests.remote.test_saving import names
from tests.serving.support import run_json

if not HAS_KERAS_LAYER:
    pytest.skip("this TensorFlow has no Keras layer", allow_module_level=True)

from tests.keras.saved import KEYS, filled, make_model, rows_from, rows_of, saved_rows, table_of

pytestmark = pytest.mark.releases


def test_a_manager_keeps_its_checkpoints_and_restores(root):
    model, other = filled(), make_model()
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), str(root), 1)
    for seed in (1, 2):
        table_of(model).assign(KEYS, rows_from(seed))
        manager.save()
    assert names(root, "*.sparse") == ["ckpt-2.sparse"]
    assert not list(root.glob("*_temp*/*"))
    tf.train.Checkpoint(model=other).restore(tf.train.latest_checkpoint(str(root)))
    assert_array_equal(rows_of(other), rows_from(2))


def test_an_export_is_loaded_and_frozen(root, capsys):
    model, ids = filled(), tf.constant(KEYS.reshape(-1, 2))
    model.export(str(root / "export"))
    run_json(capsys, "freeze", root / "export", root / "frozen")
    for name in ("export", "frozen"):
        loaded = tf.saved_model.load(str(root / name))
        # In a graph TensorFlow may fuse the dense layer's ops, which changes their rounding.
        assert_allclose(loaded.serve(ids), model(ids), atol=1e-5)


def test_the_readers_open_kerass_own_files(ram):
    model = filled()
    model.save("model.keras")
    model.save_weights("model.weights.h5")
    for name in ("model.keras", "model.weights.h5"):
        files.copy(files.path_of(name), ram / name)
        assert_array_equal(saved_rows(ram / name), rows_from(0))
