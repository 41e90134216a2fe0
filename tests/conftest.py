import pytest
import torch

import _fused_optim

pytest.register_assert_rewrite("tests.exact", "tests.forking", "tests.harness", "tests.layouts")

from tests.algorithms import ALGORITHMS, IN_TORCH  # noqa: E402
from tests.harness import Pair, Run, UnevenPair  # noqa: E402
from tests.sampling import sample  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="run all cases, not a sample")


# Last, so that the sample is drawn from what -k and -m have left.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("every_case"):
        chosen = sample(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]


def pytest_runtest_setup(item):
    # Raised from one place, these skips share one line of the summary.
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def one_thread():
    """Unless a test asks for more: OpenMP crawls on a busy machine."""
    if torch.get_num_threads() != 1:
        torch.set_num_threads(1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=_fused_optim.instruction_sets())
def instruction_set(request):
    before = _fused_optim.instruction_set()
    _fused_optim.use_instruction_set(request.param)
    yield request.param
    _fused_optim.use_instruction_set(before)


@pytest.fixture(params=ALGORITHMS, ids=str)
def algorithm(request):
    return request.param


@pytest.fixture
def run(algorithm, device):
    return Run(algorithm, device)


@pytest.fixture(params=IN_TORCH, ids=str)
def pair(request, device):
    return Pair(request.param, device)


@pytest.fixture(params=IN_TORCH, ids=str)
def uneven_pair(request, device):
    return UnevenPair(request.param, device)


@pytest.fixture
def poisoned_allocations():
    """Make torch.empty return NaN, so that reading it is always visible."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)
