import pytest

from mx_rec.compat import tf
from mx_rec.util.initialize import terminate_config_initializer

HAS_KERAS_LAYER = tuple(map(int, tf.VERSION.split(".")[:2])) >= (2, 15)
collect_ignore_glob = [] if HAS_KERAS_LAYER else ["*.py"]


@pytest.fixture(autouse=True)
def graph(tmp_path, monkeypatch):
    """In place of the other tests' fixture: these run eagerly."""
    monkeypatch.chdir(tmp_path)
    yield
    terminate_config_initializer()
