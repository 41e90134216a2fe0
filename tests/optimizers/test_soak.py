"""Long runs leak nothing, and optimizers in different threads leave each other alone."""

import ctypes
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import _fused_optim
from tests.algorithms import BY_NAME, ONE_PER_CLASS, named
from tests.harness import Run, cases, only
from tests.layouts import with_gaps

pytestmark = pytest.mark.slow

LONG, SHORT = 100_000, 2_000
# Far less than one smallest allocation, of 16 bytes, in each of SHORT steps.
SLACK = {"heap bytes": 16_000, "Python objects": 200, "GPU bytes": 0}

# Python keeps up to 4,096 of the attribute names that C code has looked up.
clear_name_cache = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


class MallocStatistics(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


@pytest.fixture(scope="module")
def heap_bytes():
    """Asks the allocator, since the resident size hides a leak until the free memory is used."""
    process = ctypes.CDLL(None)
    if sanitized := getattr(process, "__sanitizer_get_current_allocated_bytes", None):
        sanitized.restype = ctypes.c_size_t
        return sanitized
    if not hasattr(process, "mallinfo2"):
        pytest.skip("needs glibc 2.33 or newer")
    process.mallinfo2.restype = MallocStatistics
    return lambda: (statistics := process.mallinfo2()).in_use + statistics.mapped


def reachable_from(opt):
    found = [opt, type(opt), opt._algorithm, opt.state, opt.param_groups]
    for group in opt.param_groups:
        # Small integers, booleans and None are shared with the whole interpreter.
        found += [group, *(v for v in group.values() if not isinstance(v, int | None))]
        for param in group["params"]:
            found += [param, param.grad, opt.state[param], *opt.state[param].values()]
    return found


@pytest.fixture
def growth(heap_bytes):
    """Returns the names of whatever grows over many calls of `step`."""

    def measure(watched):
        gc.collect()
        clear_name_cache()
        return {
            "heap bytes": heap_bytes(),
            "Python objects": sys.getallocatedblocks(),
            "GPU bytes": torch.cuda.memory_allocated(),
            "references": [sys.getrefcount(item) for item in watched],
        }

    def soak(opt, step, count):
        for _ in range(200):  # fills the caches of Python and torch
            step()
        watched = reachable_from(opt)
        step()  # lets go of any watched tensor that a step replaces
        before = measure(watched)
        for _ in range(count):
            step()
        after = measure(watched)
        grown = {name for name in SLACK if after[name] - before[name] > SLACK[name]}
        return grown | ({"references"} if after["references"] != before["references"] else set())

    return soak


@pytest.mark.needs_real_gpu("takes minutes on the stand-in")
@only(ONE_PER_CLASS)
def test_100_000_steps_leak_nothing(run, growth):
    dtypes = [torch.float32, torch.bfloat16]
    groups = [{"params": run.new_params([(5,)], dtype)} for dtype in dtypes]
    groups[1]["lr"] = torch.tensor(0.01)
    run.warm_up(groups)
    assert growth(run.opt, run.opt.step, LONG) == set()
    assert run.opt.state[run.params[1]]["step"] > LONG


@only(named("sgd_momentum"))
@cases("layout", [with_gaps, torch.Tensor.to_sparse])
@cases("dtype", [torch.float32, torch.bfloat16])
def test_staged_copies_and_the_code_of_torch_leak_nothing(run, growth, layout, dtype):
    # Torch's sparse momentum gains entries at every step, so it starts dense here.
    run.warm_up(run.new_params([(5,)], dtype), weight_decay=0)
    run.set_grads(layout)
    assert growth(run.opt, run.opt.step, SHORT) == set()


@only(named("adamw"))
@cases("set_to_none", [False, True])
def test_new_gradients_hooks_and_new_state_leak_nothing(run, growth, set_to_none):
    run.warm_up(run.new_params([(5,)]))
    run.opt.register_step_post_hook(lambda *_: None)
    (param,), grad = run.params, run.values((5,))

    def step():
        run.opt.state[param].clear()
        run.opt.zero_grad(set_to_none)
        param.grad = grad.clone()
        run.opt.step()

    assert growth(run.opt, step, SHORT) == set()


def shorten_a_buffer(run):
    run.opt.state[run.params[-1]]["exp_avg"] = run.values((1,))


def spoil_a_setting(run):
    run.opt.param_groups[0]["eps"] = [1e-8]


@only(named("adamw"))
@cases("damage", [shorten_a_buffer, spoil_a_setting])
def test_refused_steps_leak_nothing(run, growth, damage):
    run.warm_up()
    damage(run)

    def step():
        with pytest.raises((RuntimeError, TypeError), match=r"exp_avg|eps"):
            run.opt.step()

    assert growth(run.opt, step, SHORT) == set()


@only(named("adamw"))
def test_a_leak_would_be_seen(run, growth):
    run.warm_up()
    kept = []
    grown = growth(run.opt, lambda: kept.append((run.params[0], torch.empty(1))), SHORT)
    assert grown == {"heap bytes", "Python objects", "references"}


def prepared(name, dtype, lr, device):
    """Large enough for several threads, with a staged parameter, and with no state yet."""
    run = Run(BY_NAME[name], device)
    params = run.new_params([(2 * _fused_optim.thread_grain + 1,), (37,)], dtype)
    run.start([*params, nn.Parameter(with_gaps(run.values((5,), dtype)))], lr=lr)
    run.set_grads()
    return run


@cases("threads_each", [1, 2])
@cases("second", [("adamw", torch.bfloat16, 0.002), ("rmsprop_graves", torch.float32, 0.002)])
def test_two_threads_get_the_results_that_each_gets_alone(device, second, threads_each):
    setups = [("adamw", torch.bfloat16, 0.01), second]

    def train(run, barrier, thread_count):
        torch.set_num_threads(thread_count)
        try:
            for _ in range(40):
                barrier.wait()
                run.opt.step()
        except BaseException:
            barrier.abort()
            raise
        return run.stored_bits()

    alone = [train(prepared(*setup, device), threading.Barrier(1), 1) for setup in setups]
    runs, barrier = [prepared(*setup, device) for setup in setups], threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda run: train(run, barrier, threads_each), runs))
    assert together == alone
