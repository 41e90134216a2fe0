"""The averaged and the float32 weights, as a model gets them."""

import copy
import pickle
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fused_optim
from tests.harness import cases, through_disk

DECAY = 0.9
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Job:
    def __init__(self, device="cpu", dtype=torch.float32, seed=0, name="AdamW", **options):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
        self.model[2].weight = self.model[0].weight
        self.model.to(device, dtype)
        options = {"lr": 0.05, "ema_decay": DECAY} | options
        self.opt = getattr(fused_optim, name)(self.model.parameters(), **options)

    def loss(self, step):
        batch = torch.randn(16, 8, generator=torch.Generator().manual_seed(step)) + step
        return (self.model(batch.to(self.model[0].weight)) - 1).square().mean()

    def train(self, steps):
        """Returns the model's state after each step."""
        history = []
        for step in steps:
            self.loss(step).backward()
            self.opt.step()
            self.opt.zero_grad()
            history.append(self.weights())
        return history

    def weights(self):
        return copy.deepcopy(self.model.state_dict())

    def averages(self):
        return self.opt.ema_state_dict(self.model)


def mean_of(history):
    shares = torch.tensor([DECAY**age for age in range(len(history))][::-1])
    shares /= shares.sum()
    return {
        key: sum(share * past[key] for share, past in zip(shares, history, strict=True))
        if last.is_floating_point()
        else last
        for key, last in history[-1].items()
    }


def assert_equal(got, want):
    torch.testing.assert_close(dict(got), dict(want), rtol=0, atol=0)


@cases("in_backward", [False, True])
def test_buffers_are_averaged_on_request(device, in_backward):
    job = Job(device)
    job.opt.average_buffers(job.model)
    if in_backward:
        fused_optim.step_in_backward(job.opt, bucket_bytes=1)
    history = job.train(range(5))
    torch.testing.assert_close(dict(job.averages()), mean_of(history))
    with job.opt.ema_weights(job.model):
        assert_equal(job.weights(), job.averages())
    assert_equal(job.weights(), history[-1])


def test_skipped_step_leaves_the_buffers_average_alone(device):
    job = Job(device, skip_nonfinite=True)
    job.opt.average_buffers(job.model)
    history = job.train(range(2))
    (job.loss(2) / 0).backward()
    job.opt.step()
    job.opt.zero_grad()
    torch.testing.assert_close(job.averages()["1.running_var"], mean_of(history)["1.running_var"])


def test_buffers_average_resumes(device):
    job, other = jobs = [Job(device, torch.bfloat16, seed) for seed in range(2)]
    for one in jobs:
        one.opt.average_buffers(one.model)
    job.train(range(3))
    other.model.load_state_dict(job.weights())
    other.opt.load_state_dict(through_disk(job.opt.state_dict()))
    for one in jobs:
        one.train([3])
    assert_equal(other.averages(), job.averages())


def test_buffers_of_another_size_are_refused():
    job = Job()
    job.opt.average_buffers(job.model)
    job.train([0])
    job.model.register_buffer("added", torch.zeros(3))
    job.opt.average_buffers(job.model)
    with pytest.raises(RuntimeError, match="have 19 elements, but their average has 16"):
        job.averages()


def test_live_buffers_come_back_after_a_block_that_changed_them(device):
    job = Job(device)
    before = job.train(range(2))[-1]
    with job.opt.ema_weights(job.model):
        job.loss(9)
        job.model[1].running_var = torch.zeros(8, device=device)
    assert_equal(job.weights(), before)


def test_exported_average_is_a_copy_that_keeps_tied_weights_tied(device):
    job = Job(device, torch.bfloat16)
    before = job.train(range(3))[-1]
    exported = job.averages()
    with job.opt.ema_weights():
        assert_equal(exported, job.weights())
    assert exported["0.weight"] is exported["2.weight"]
    for value in exported.values():
        value.zero_()
    assert_equal(job.weights(), before)
    assert job.averages()["0.bias"].any()


def test_average_is_seen_inside_one_autocast_region():
    job = Job()
    job.train(range(3))

    def raw_averaged_raw(around_each):
        with around_each():
            losses = [job.loss(9)]
        with job.opt.ema_weights(), around_each():
            losses.append(job.loss(9))
        with around_each():
            return [*losses, job.loss(9)]

    want = raw_averaged_raw(lambda: torch.autocast("cpu"))
    with torch.autocast("cpu"):
        assert raw_averaged_raw(torch.enable_grad) == want
    assert want[0] != want[1]


@cases("action", [lambda opt: opt.state_dict(), lambda opt: opt.load_state_dict({}), pickle.dumps])
def test_no_checkpoint_inside_the_block(action):
    job = Job()
    job.train([0])
    with job.opt.ema_weights(), pytest.raises(RuntimeError, match="inside ema_weights"):
        action(job.opt)


def test_interrupt_at_the_end_of_the_block_loses_no_weight():
    class InterruptsTheThirdCopy(torch.overrides.TorchFunctionMode):
        copies = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.copies += function is torch.Tensor.copy_
            if self.copies == 3:
                self.copies += 1
                signal.default_int_handler(signal.SIGINT, None)
            return function(*args, **kwargs or {})

    job = Job()
    before = job.train(range(3))[-1]
    block = job.opt.ema_weights()
    block.__enter__()
    with pytest.raises(KeyboardInterrupt), InterruptsTheThirdCopy():
        block.__exit__(None, None, None)
    assert_equal(job.weights(), before)
    job.train([3])


def save(job, folder):
    model, opt = get_state_dict(job.model, job.opt)
    dcp.save({"model": model, "opt": opt}, checkpoint_id=folder)


def load(job, folder):
    model, opt = get_state_dict(job.model, job.opt)
    held = {"model": model, "opt": opt}
    dcp.load(held, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_state_dict(job.model, job.opt, model_state_dict=held["model"], optim_state_dict=held["opt"])


@cases("name", ["AdamW", "Adagrad"])
@cases("was_on", [False, True])
def test_average_at_a_dcp_resume(tmp_path, name, was_on):
    first = Job(name=name, ema_decay=DECAY if was_on else None)
    if was_on:
        first.opt.average_buffers(first.model)
    history = first.train(range(3))
    save(first, tmp_path)
    second = Job(seed=1, name=name)
    second.opt.average_buffers(second.model)
    load(second, tmp_path)
    assert_equal(second.averages(), first.averages() if was_on else first.weights())
    history = history * was_on + second.train([3, 4])
    torch.testing.assert_close(dict(second.averages()), mean_of(history))


def test_first_step_of_a_warm_up_counts_for_the_average():
    job = Job(lr=0.0)
    history = job.train([0])
    job.opt.param_groups[0]["lr"] = 0.1
    history += job.train([1])
    torch.testing.assert_close(job.averages()["0.weight"], mean_of(history)["0.weight"])


def test_count_without_an_average_starts_anew(device):
    job = Job(device)
    job.train(range(3))
    for state in job.opt.state.values():
        del state["ema"]
    history = job.train([3, 4])
    torch.testing.assert_close(job.averages()["0.weight"], mean_of(history)["0.weight"])


def test_optimizer_that_was_given_copies_says_so():
    """As DeepSpeed does."""
    job = Job()
    flat = nn.utils.parameters_to_vector(job.model.parameters()).detach()
    flat.grad = torch.ones_like(flat)
    job.opt.param_groups[0]["params"] = [flat]
    job.opt.step()
    with pytest.raises(RuntimeError, match=r"ema_weights.*copies"), job.opt.ema_weights():
        pass


def test_another_model_is_refused():
    with pytest.raises(ValueError, match="none of this optimizer's parameters"):
        Job().opt.ema_state_dict(Job().model)


@cases(("name", "settings"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_master_weights_start_from_float32_and_follow_it(device, name, settings):
    wide = Job(device, name=name, **settings)
    storage = {"master_weights": True, "state_dtype": torch.float32}
    narrow = Job(device, torch.bfloat16, seed=1, name=name, **storage, **settings)
    narrow.opt.load_master_state_dict(narrow.model, wide.weights())
    for _ in range(3):
        assert_equal(narrow.opt.master_state_dict(narrow.model), wide.weights())
        for p, q in zip(narrow.model.parameters(), wide.model.parameters(), strict=True):
            p.grad = torch.randn_like(p)
            q.grad = p.grad.float()
        wide.opt.step()
        narrow.opt.step()


def test_master_weights_cannot_start_before_a_dampened_first_step():
    job = Job(dtype=torch.bfloat16, name="SGD", master_weights=True, momentum=0.9, dampening=0.5)
    with pytest.raises(RuntimeError, match="dampening"):
        job.opt.load_master_state_dict(job.model, Job().weights())


@cases("name", ["AdamW", "Lamb"])
def test_dcp_resumes_after_master_weights_were_loaded(tmp_path, name):
    first, second = jobs = [
        Job(dtype=torch.bfloat16, name=name, master_weights=True) for _ in range(2)
    ]
    for job in jobs:
        job.model[1].float()
        job.opt.load_master_state_dict(job.model, Job().weights())
    first.train(range(3))
    save(first, tmp_path)
    load(second, tmp_path)
    assert_equal(second.train([3])[0], first.train([3])[0])


def test_buffers_are_averaged_beside_a_parameter_that_is_never_used():
    job = Job()
    job.model.unused = nn.Parameter(torch.zeros(2))
    job.opt = fused_optim.Adagrad(job.model.parameters(), ema_decay=DECAY)
    job.opt.average_buffers(job.model)
    history = job.train(range(3))
    torch.testing.assert_close(dict(job.averages()), mean_of(history))


def test_exported_master_weight_that_was_zeroed_is_zero(device):
    job = Job(device, torch.bfloat16, master_weights=True)
    job.train(range(2))
    job.model[0].weight.data.zero_()
    assert not job.opt.master_state_dict(job.model)["0.weight"].bfloat16().any()


def test_master_state_dict_needs_master_weights():
    job = Job()
    with pytest.raises(RuntimeError, match="master_weights=True"):
        job.opt.master_state_dict(job.model)


def test_rows_put_back_after_each_step_stay_frozen(device):
    torch.manual_seed(0)
    table = nn.Parameter(torch.randn(128, 64).to(device, torch.bfloat16))
    frozen = table.detach()[1:].clone()
    opt = fused_optim.AdamW([table], 5e-3, master_weights=True, state_dtype="int8", ema_decay=0.99)
    table.grad = torch.zeros_like(table)
    table.grad[0] = 1
    for _ in range(150):
        opt.step()
        table.data[1:] = frozen
    with opt.ema_weights():
        assert torch.equal(table[1:], frozen)
