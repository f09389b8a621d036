import pytest

from mx_rec.util.initialize import init
from tests.support.card import emulated_card, forget_plugins
from tests.support.transports import TRANSPORTS


@pytest.fixture(autouse=True)
def _own_choice_of_backend(accelerator):
    if accelerator:
        pytest.skip("these tests choose their backends themselves")


@pytest.fixture(params=["dynamic", "static"])
def shapes(request, device):
    """Puts the tables on --device."""
    init(device=device, use_dynamic=request.param == "dynamic")
    return request.param


@pytest.fixture
def plugin_folder(tmp_path, monkeypatch):
    """Where a test may put a plug-in of its own."""
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    forget_plugins()


@pytest.fixture
def card():
    with emulated_card():
        yield


@pytest.fixture
def transport(request):
    with TRANSPORTS[request.param].machine():
        yield TRANSPORTS[request.param]
