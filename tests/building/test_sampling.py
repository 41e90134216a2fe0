"""The sample of cases is small, repeats, and leaves out no function, device or value."""

import pytest

from tests.sampling import sample

pytest_plugins = ["pytester"]

SOURCE = """
import pytest

@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("size", range(5))
@pytest.mark.parametrize(("a", "b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_product(device, size, a, b): ...

@pytest.mark.every_case
@pytest.mark.parametrize("a", range(3))
@pytest.mark.parametrize("b", range(3))
def test_whole(a, b): ...

def test_plain(): ...
"""


@pytest.fixture
def items(pytester):
    pytester.makeini("[pytest]\nmarkers =\n cuda\n every_case")
    return pytester.getitems(SOURCE)


def cases_of(name, items):
    return [item for item in sample(items) if item.originalname == name]


@pytest.mark.parametrize("where", ["cpu", "gpu"])
def test_every_value_and_row_runs_on_each_device(items, where):
    cases = [item.callspec.params for item in cases_of("test_product", items)]
    cases = [case for case in cases if case["device"] == where]
    assert sorted(case["size"] for case in cases) == [0, 1, 2, 3, 4]
    assert len({(case["a"], case["b"]) for case in cases}) == 4


def test_marked_and_plain_tests_are_kept(items):
    assert len(cases_of("test_whole", items)) == 9
    assert len(cases_of("test_plain", items)) == 1


def test_the_order_of_collection_changes_nothing(items):
    assert sample(items) == sample(items[::-1])
