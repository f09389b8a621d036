"""What tests in several areas share."""

import os

if os.environ.get("MXREC_TEST_ON_CARD"):  # In a child process of `pytest --emulate`.
    import pytest

    from tests.support import card

    card.offload_every_session(pytest.MonkeyPatch())
