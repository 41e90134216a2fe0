"""The average, master bits and 8-bit state under the wrappers that shard a model."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
    fully_shard,
)
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint

import fused_optim
from tests.algorithms import BY_NAME
from tests.distributed.pool import RankFailed
from tests.distributed.training import Job, ZeroJob, alone, ddp, fsdp2, mesh, new_model
from tests.harness import cases

ADAMW = BY_NAME["adamw"]
WIDTH = 96  # enough for 8-bit state on each of two ranks


def whole(state_dict):
    values = (v.full_tensor() if isinstance(v, DTensor) else v for v in state_dict.values())
    return [value.detach().clone() for value in values]


def validate_and_go_on(spread, job=Job, gives_model=True):
    job = job(ADAMW, spread, ema_decay=0.9)
    opt = getattr(job.opt, "optim", job.opt)
    job.train()
    batch = torch.ones(2, 5)
    with torch.no_grad():
        outputs = [job.model(batch)]
        with opt.ema_weights(job.model if gives_model else None):
            outputs.append(job.model(batch))
        outputs.append(job.model(batch))
    exported = whole(opt.ema_state_dict(job.model))
    job.train([9])
    return outputs, exported, whole(job.model.state_dict())


@cases(("spread", "job", "gives_model"), [(fsdp2, Job, True), (ddp, ZeroJob, False)])
def test_average_reaches_and_leaves_the_whole_model(ranks, spread, job, gives_model):
    want = validate_and_go_on(alone)
    for got in ranks(2).run(validate_and_go_on, spread, job, gives_model):
        torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-5)


def test_average_under_fsdp2_needs_the_model(ranks):
    with pytest.raises(RankFailed, match=r"need ema_weights\(model\)"):
        ranks(2).run(validate_and_go_on, fsdp2, gives_model=False)


def master_weights_round_trip(spread, job):
    job = job(ADAMW, spread, torch.bfloat16, master_weights=True)
    opt, exact = getattr(job.opt, "optim", job.opt), new_model(torch.float32).parameters()
    given = {
        name: distribute_tensor(p.detach(), mesh(), q.placements) if isinstance(q, DTensor) else p
        for (name, q), p in zip(job.model.named_parameters(), exact, strict=True)
    }
    opt.load_master_state_dict(job.model, given)
    return whole(opt.master_state_dict(job.model)), whole(job.model.state_dict())


@cases(("spread", "job"), [(fsdp2, Job), (ddp, ZeroJob)])
def test_master_weights_load_and_export(ranks, spread, job):
    want = whole(new_model(torch.float32).state_dict())
    for masters, weights in ranks(2).run(master_weights_round_trip, spread, job):
        torch.testing.assert_close(masters, want, rtol=0, atol=0)
        torch.testing.assert_close(weights, [value.bfloat16() for value in want])


def sharded(model):
    return fully_shard(model, mesh=mesh())


def fsdp1(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


class Wide:
    def __init__(self, wrap, options):
        torch.manual_seed(0)
        layers = nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)
        self.model = wrap(nn.Sequential(*layers).bfloat16())
        self.opt = fused_optim.AdamW(self.model.parameters(), **options)

    def train(self, seeds):
        for seed in seeds:
            batch = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(seed)).bfloat16()
            loss = (self.model(batch) - batch).float().square().mean()
            loss.backward()
            self.opt.step()
            self.opt.zero_grad()
        return loss.item()


def through_dcp(saving, loading):
    def resume(first, second):
        options = dsd.StateDictOptions(**saving)
        weights, state = copy.deepcopy(dsd.get_state_dict(first.model, first.opt, options=options))
        options = dsd.StateDictOptions(**loading)
        dsd.set_model_state_dict(second.model, weights, options=options)
        dsd.set_optimizer_state_dict(second.model, second.opt, state, options=options)

    return resume


def through_fsdp1(first, second):
    # With CPU parameters, torch's offload would leave both moments in one buffer.
    config = FullOptimStateDictConfig(offload_to_cpu=False)
    fsdp = FullyShardedDataParallel
    fsdp.set_state_dict_type(first.model, StateDictType.FULL_STATE_DICT, None, config)
    state = copy.deepcopy(fsdp.optim_state_dict(first.model, first.opt))
    for source, target in zip(first.model.parameters(), second.model.parameters(), strict=True):
        target.detach().copy_(source.detach())
    second.opt.load_state_dict(fsdp.optim_state_dict_to_load(second.model, second.opt, state))


FLAT, FULL = {"flatten_optimizer_state_dict": True}, {"full_state_dict": True}
FORMS = {
    "flat": (sharded, through_dcp(FLAT, FLAT)),
    "from rank 0": (
        sharded,
        through_dcp(FULL | {"cpu_offload": True}, FULL | {"broadcast_from_rank0": True}),
    ),
    "FSDP1": (fsdp1, through_fsdp1),
}


def later_losses(form, options):
    wrap, resume = FORMS[form]
    first, second = Wide(wrap, options), Wide(wrap, options)
    first.train(range(3))
    resume(first, second)
    return [job.train(range(3, 6)) for job in (first, second)]


STORAGE = [{"state_dtype": torch.float32}, {"state_dtype": torch.int8}]
MORE_ARRAYS = [{"master_weights": True}, {"ema_decay": 0.9}]


@cases(
    ("form", "options"),
    [(form, o) for form in FORMS for o in STORAGE + MORE_ARRAYS * (form != "FSDP1")],
)
def test_every_form_of_checkpoint_resumes(ranks, form, options):
    for unbroken, resumed in ranks(2).run(later_losses, form, options):
        assert resumed == unbroken


@cases("options", MORE_ARRAYS)
def test_fsdp1_is_refused_at_the_first_step_for_what_it_cannot_save(ranks, options):
    with pytest.raises(RankFailed, match=r"(?s)in train.*FullyShardedDataParallel cannot gather"):
        ranks(2).run(later_losses, "FSDP1", options)


def train_with_reentrant_checkpoints(in_backward, passes=1):
    job = Job(ADAMW, fsdp2)
    for layer in (job.model[2], job.model[4]):
        layer.forward = lambda x, inner=layer.forward: checkpoint(inner, x, use_reentrant=True)
    if in_backward:
        fused_optim.step_in_backward(job.opt, bucket_bytes=1)
    for step in range(3):
        for _ in range(passes):
            job.loss(step).backward()
        job.opt.step()
        job.opt.zero_grad()
    return job.outcome().bits()


def test_step_in_backward_with_reentrant_checkpoints_under_fsdp2(ranks):
    want, got = (ranks(2).run(train_with_reentrant_checkpoints, early) for early in (False, True))
    assert got == want


def test_accumulation_stops_the_step_in_backward_under_fsdp2(ranks):
    with pytest.raises(RankFailed, match=r"step_in_backward.*paused"):
        ranks(2).run(train_with_reentrant_checkpoints, True, passes=2)


def step_lamb_under_fsdp1():
    model = fsdp1(torch.nn.Linear(4, 4))
    opt = fused_optim.Lamb(model.parameters(), max_grad_norm=None)
    model(torch.ones(4)).sum().backward()
    with pytest.raises(RuntimeError, match="flat shares"):
        opt.step()


def test_sums_over_a_tensor_are_refused_under_fsdp1(ranks):
    ranks(2).run(step_lamb_under_fsdp1)
