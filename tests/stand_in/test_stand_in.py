"""The stand-in objects to what a GPU objects to. Otherwise its passing tests would mean little."""

import signal
import subprocess
import sys

import pytest
import torch

from tests import stand_in

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not stand_in.IS_ACTIVE, reason="tests the stand-in"),
]


def test_the_host_cannot_read_device_memory():
    program = "import ctypes, torch; ctypes.string_at(torch.ones(1, device='cuda').data_ptr(), 4)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGSEGV


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize("operator", [torch.add, torch.dot])
def test_operands_must_share_a_device(operator, other):
    with pytest.raises(RuntimeError, match="same device"):
        operator(torch.ones(3, device="cuda"), torch.ones(3, device=other))


@pytest.mark.parametrize("sync", [torch.Tensor.item, torch.Tensor.cpu, lambda x: x[x > 0]])
def test_syncs_are_seen(sync):
    tensor = torch.ones(1, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        sync(tensor)
    assert "cudaStreamSynchronize" in [event.name for event in profile.events()]


def test_a_graph_runs_only_when_replayed_and_freezes_values_on_the_cpu():
    total, addend = torch.zeros(2, device="cuda"), torch.tensor(1.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total.add_(addend * total.new_ones(2))
    assert total.tolist() == [0, 0]
    addend.fill_(100)
    graph.replay()
    graph.replay()
    assert total.tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_kernel_of_torch_that_is_not_routed_fails():
    nested = torch.nested.nested_tensor([torch.ones(2, 2), torch.ones(3, 2)], device="cuda")
    with pytest.raises(RuntimeError, match="no route"):
        nested.to_padded_tensor(0)
