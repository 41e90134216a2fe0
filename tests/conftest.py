import pytest
import torch

import _fused_optim

pytest.register_assert_rewrite("tests.exact", "tests.forking", "tests.harness", "tests.layouts")

from tests import stand_in  # noqa: E402
from tests.algorithms import ALGORITHMS, IN_TORCH  # noqa: E402
from tests.harness import Pair, Run, UnevenPair  # noqa: E402
from tests.sampling import sample  # noqa: E402

NOT_QUICK = ("cuda", "sanitizer", "slow", "stack")


def pytest_addoption(parser):
    group = parser.getgroup("fused_optim")
    group.addoption("--every-case", action="store_true", help="run all cases, not a sample")
    group.addoption("--quick", action="store_true", help=f"leave out {', '.join(NOT_QUICK)}")
    group.addoption("--only", choices=["cpu", "cuda"], help="run the tests of one device")


def is_wanted(item, config):
    if config.getoption("quick") and any(map(item.get_closest_marker, NOT_QUICK)):
        return False
    return config.getoption("only") != ("cpu" if item.get_closest_marker("cuda") else "cuda")


# Last, so that the sample is drawn from what -k and -m have left.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    wanted = [item for item in items if is_wanted(item, config)]
    chosen = set(wanted) if config.getoption("every_case") else sample(wanted)
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
    # The longest go first, or one worker would be left with them at the end.
    items.sort(key=lambda item: item.get_closest_marker("sanitizer") is None)


def pytest_runtest_setup(item):
    # Raised from one place, these skips share one line of the summary for each reason.
    if not item.get_closest_marker("cuda"):
        return
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, or scripts/stand_in_gpu")
    if stand_in.IS_ACTIVE and (mark := item.get_closest_marker("needs_real_gpu")):
        pytest.skip(mark.args[0])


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
