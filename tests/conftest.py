import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import pytest

from mx_rec.compat import tf
from mx_rec.util.initialize import terminate_config_initializer

tf.logging.set_verbosity(tf.logging.ERROR)


def pytest_runtest_setup(item):
    if item.get_closest_marker("estimator") and not hasattr(tf, "estimator"):
        pytest.skip("this TensorFlow has no tf.estimator")


@pytest.fixture(autouse=True)
def graph(tmp_path, monkeypatch):
    """Each test has a graph and a working directory of its own, and the default settings."""
    monkeypatch.chdir(tmp_path)
    with tf.Graph().as_default() as fresh:
        yield fresh
    terminate_config_initializer()


@pytest.fixture(params=["switch", "function"])
def control_flow(request):
    """Both ways in which TensorFlow builds `cond` and `while_loop`."""
    was_function_style = tf.control_flow_v2_enabled()
    choose = {True: tf.enable_control_flow_v2, False: tf.disable_control_flow_v2}
    choose[request.param == "function"]()
    yield request.param
    choose[was_function_style]()
