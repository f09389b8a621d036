# ruff: noqa: E402
import contextlib
import faulthandler
import gc
import os
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads spin as each process starts.
gc.disable()  # Until the tests are collected. Imports make little garbage, and much to walk.

import pytest

from mx_rec.compat import devices, tf
from mx_rec.util.initialize import terminate_config_initializer
from tests.support import card
from tests.support.accelerator import SECOND_CPU, keep_tables_off_gpu, use_everywhere

tf.logging.set_verbosity(tf.logging.ERROR)

# The docs' examples are written for this release.
collect_ignore = [] if tf.VERSION.startswith("2.15.") else ["docs"]
TERMINAL = pytest.StashKey()
GRACE_SECONDS = 30


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator",
        choices=["dynamic", "static"],
        help="keep the tables' caches on --device, with these shapes",
    )
    parser.addoption(
        "--emulate",
        action="store_true",
        help="with --accelerator: use the emulated Ascend card, in mixed mode, and not --device",
    )
    parser.addoption(
        "--device",
        default=SECOND_CPU,
        help="the accelerator, such as GPU:0; GPUs are hidden unless this names one "
        "(default: %(default)s)",
    )


def pytest_configure(config):
    config.stash[TERMINAL] = os.dup(sys.__stderr__.fileno())
    device, shapes = config.getoption("device"), config.getoption("accelerator")
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.delenv("MXREC_DEVICE", raising=False)
    patch.delenv("MXREC_STATIC_SHAPES", raising=False)
    if device == SECOND_CPU:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
    else:
        _require_gpu(device)
        patch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Workers and ranks share the card.
    if config.getoption("emulate"):
        _use_emulated_card(config, shapes)
    elif shapes is not None:
        use_everywhere(patch, device, shapes == "static")
    elif device != SECOND_CPU:
        keep_tables_off_gpu(patch)


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def _use_emulated_card(config, shapes):
    if shapes is None:
        raise pytest.UsageError("--emulate needs --accelerator=dynamic or --accelerator=static.")
    cleanup = contextlib.ExitStack()
    config.add_cleanup(cleanup.close)
    cleanup.enter_context(card.emulated_card())
    patch = cleanup.enter_context(pytest.MonkeyPatch.context())
    patch.setenv("MXREC_STATIC_SHAPES", str(int(shapes == "static")))
    patch.setenv(card.EVERYWHERE, "1")
    card.offload_every_session(patch)


def _require_gpu(device):
    gpus = [f"GPU:{i}" for i in range(devices.visible_gpus())]
    if device not in gpus:
        raise pytest.UsageError(
            f"--device is {device}, and TensorFlow sees {', '.join(gpus) or 'no GPU'}. Name a GPU "
            f"that it sees, or leave the option out to use {SECOND_CPU}."
        )


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_set_timer(item, settings):
    """The timeout is a signal, whose handler cannot run during a call of native code.

    So a thread that needs no interpreter lock then prints every stack, and ends the run.
    """
    seconds = settings.timeout + GRACE_SECONDS
    faulthandler.dump_traceback_later(seconds, exit=True, file=item.config.stash[TERMINAL])


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_cancel_timer():
    faulthandler.cancel_dump_traceback_later()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_backend") and item.config.getoption("accelerator"):
        pytest.skip("this tests the CPU backend")
    if item.get_closest_marker("not_on_card") and item.config.getoption("emulate"):
        pytest.skip(item.get_closest_marker("not_on_card").args[0])
    if item.get_closest_marker("estimator") and not hasattr(tf, "estimator"):
        pytest.skip("this TensorFlow has no tf.estimator")


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Or each rewrite and each full collection would walk all that TensorFlow has imported."""
    gc.collect()
    gc.freeze()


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


@pytest.fixture
def device(request):
    """What --device names."""
    return request.config.getoption("device")


@pytest.fixture(params=["switch", "function"])
def control_flow(request):
    """Both ways in which TensorFlow builds `cond` and `while_loop`."""
    was_function_style = tf.control_flow_v2_enabled()
    choose = {True: tf.enable_control_flow_v2, False: tf.disable_control_flow_v2}
    choose[request.param == "function"]()
    yield request.param
    choose[was_function_style]()
