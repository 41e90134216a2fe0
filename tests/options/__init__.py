import pytest

pytest.register_assert_rewrite("tests.options.formats", "tests.options.stepwise")
