"""A forked child has none of its parent's threads, and must not wait for them."""

import subprocess
import sys

import pytest

from tests.harness import cases

# A process of its own, since it matters whether anything has started threads before.
PROGRAM = """
import os, signal, torch, fused_optim

def optimizer(tensors, size):
    params = [torch.zeros(size) for _ in range(tensors)]
    for param in params:
        param.grad = torch.ones(size)
    return fused_optim.SGD(params, lr=1.0, max_grad_norm=1e9)

def in_child(opt):
    '''Prints how far a step moves a weight, and whether it starts a thread.'''
    if os.fork() == 0:
        signal.alarm(30)
        weight = opt.param_groups[0]["params"][-1][-1]
        before = weight.item(), len(os.listdir("/proc/self/task"))
        opt.step()
        print(before[0] - weight.item(), len(os.listdir("/proc/self/task")) > before[1], flush=True)
        os._exit(0)
    os.wait()

torch.set_num_threads(1)
small, large = optimizer(300, 1000), optimizer(1, 100_000)
torch.set_num_threads(2)
{parent}
in_child(small)
{then}
"""


@pytest.mark.slow
@cases(
    ("parent", "then", "expected"),
    [
        ("small.step()", "in_child(large)", ["1.0 False", "1.0 False"]),
        ("torch.ones(100_000).exp()", "", ["1.0 False"]),
        ("", "in_child(large)", ["1.0 False", "1.0 True"]),
    ],
)
def test_child_steps_and_starts_threads_only_where_it_is_safe(parent, then, expected):
    program = PROGRAM.format(parent=parent, then=then)
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.splitlines() == expected
