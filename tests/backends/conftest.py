import sys
from pathlib import Path

import pytest

from mx_rec.util.initialize import init

STAND_IN = Path(__file__).with_name("stand_in")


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
def forget_plugins():
    yield
    for name in [name for name in sys.modules if name.startswith(("npu_bridge", "npu_device"))]:
        del sys.modules[name]


@pytest.fixture
def npu_bridge(monkeypatch, forget_plugins):
    monkeypatch.syspath_prepend(STAND_IN)
