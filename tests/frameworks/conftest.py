import os
import sys
from unittest import mock

import pytest

# Read once, when the library is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_itemcollected(item):
    item.add_marker("stack")


@pytest.fixture(autouse=True)
def forget_global_settings():
    """The frameworks keep their device and precision in singletons and in the environment."""
    reset_accelerate()
    with mock.patch.dict(os.environ):
        yield
    reset_accelerate()


def reset_accelerate():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
