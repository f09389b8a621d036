import pytest

from mx_rec import emulator


@pytest.fixture(autouse=True)
def installed():
    was_installed = emulator.is_installed()
    emulator.install()
    yield
    emulator.uninstall()
    if was_installed:
        emulator.install()
