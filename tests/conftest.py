import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import pytest

from mx_rec.compat import tf
from mx_rec.util.initialize import terminate_config_initializer
from tests.support.accelerator import SECOND_CPU, use_everywhere

tf.logging.set_verbosity(tf.logging.ERROR)


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator",
        choices=["dynamic", "static"],
        help="keep the tables' caches on --device, with these shapes",
    )
    parser.addoption("--device", default=SECOND_CPU, help="default: %(default)s")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_backend: skipped with --accelerator")
    if "GPU" not in config.getoption("device").upper():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.pop("MXREC_DEVICE", None)
    os.environ.pop("MXREC_STATIC_SHAPES", None)
    shapes = config.getoption("accelerator")
    if shapes is not None:
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        use_everywhere(patch, config.getoption("device"), shapes == "static")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_backend") and item.config.getoption("accelerator"):
        pytest.skip("this tests the CPU backend")
    if item.get_closest_marker("estimator") and not hasattr(tf, "estimator"):
        pytest.skip("this TensorFlow has no tf.estimator")


@pytest.fixture(autouse=True)
def graph(tmp_path, monkeypatch):
    """Each test has a graph and a working directory of its own, and the default settings."""
    monkeypatch.chdir(tmp_path)
    with tf.Graph().as_default() as fresh:
        yield fresh
    terminate_config_initializer()


@pytest.fixture
def accelerator(request):
    """The shapes that --accelerator asks for, "dynamic" or "static"; None on the CPU backend."""
    return request.config.getoption("accelerator")


@pytest.fixture(params=["switch", "function"])
def control_flow(request):
    """Both ways in which TensorFlow builds `cond` and `while_loop`."""
    was_function_style = tf.control_flow_v2_enabled()
    choose = {True: tf.enable_control_flow_v2, False: tf.disable_control_flow_v2}
    choose[request.param == "function"]()
    yield request.param
    choose[was_function_style]()
