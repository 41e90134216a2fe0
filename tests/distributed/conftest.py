import pytest

pytest.register_assert_rewrite("tests.distributed.training")

from tests.distributed.pool import Pool  # noqa: E402


def pytest_itemcollected(item):
    item.add_marker("stack")


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2).run(function, *args)` returns what the function returned on each of two ranks."""
    pools = {}
    yield lambda size: pools.setdefault(size, Pool(size))
    for pool in pools.values():
        pool.close()
