"""The options across ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import fused_optim
from tests.algorithms import BY_NAME, ONE_PER_CLASS
from tests.distributed.pool import RankFailed
from tests.distributed.test_checkpoints import contents
from tests.distributed.training import (
    STEPS,
    Job,
    ZeroJob,
    alone,
    ddp,
    fsdp2,
    local,
    mesh,
    new_model,
    replicated,
    train,
)
from tests.harness import bits, cases, only

ADAMW = BY_NAME["adamw"]
MAX_NORM = 0.05


def hybrid(model):
    """Sharded over one dimension of the mesh and replicated over the other."""
    grid = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("copy", "shard"))
    return fully_shard(model, mesh=grid)


def clip_and_average(algorithm, spread):
    job = Job(algorithm, spread, max_grad_norm=MAX_NORM, ema_decay=0.5)
    outcome = job.train()
    with job.opt.ema_weights(job.model):
        averages = job.outcome()
    assert job.outcome().bits() == outcome.bits()
    return outcome, averages, float(job.opt.grad_norm)


@only(ONE_PER_CLASS)
@cases("spread", [ddp, fsdp2, replicated])
def test_norm_is_global_and_averages_are_sharded(ranks, algorithm, spread):
    want, want_averages, norm = clip_and_average(algorithm, alone)
    assert norm > MAX_NORM
    results = ranks(2).run(clip_and_average, algorithm, spread)
    assert results[0][2] == results[1][2] == pytest.approx(norm, rel=1e-4)
    for outcome, averages, _ in results:
        outcome.assert_close_to(want)
        averages.assert_close_to(want_averages)


def norm_of_first_step(spread):
    job = Job(ADAMW, spread, max_grad_norm=MAX_NORM)
    job.step(0)
    return float(job.opt.grad_norm)


def test_replicas_of_a_shard_count_once(ranks):
    norms = ranks(2).run(norm_of_first_step, hybrid)
    assert norms == [pytest.approx(norm_of_first_step(alone), rel=1e-5)] * 2


def step_with_a_nan_on_rank_1(after):
    job = Job(ADAMW, fsdp2, skip_nonfinite=True)
    before = job.train(range(after))
    job.opt.zero_grad()
    job.loss(after).backward()
    if job.rank == 1:
        local(job.params[0].grad)[0, 0] = float("nan")
    else:
        job.params[1].grad = None
    job.opt.step()
    return job.outcome().bits() == before.bits(), job.opt.skipped_steps


@cases("after", [0, 2])
def test_a_nan_on_one_rank_skips_the_step_on_all(ranks, after):
    assert ranks(2).run(step_with_a_nan_on_rank_1, after) == [(True, 1)] * 2


def build_on_fsdp1(**options):
    model = FullyShardedDataParallel(
        new_model(torch.float32), device_id=torch.device("cpu"), use_orig_params=True
    )
    fused_optim.AdamW(model.parameters(), **options)


@cases("options", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}])
def test_a_norm_of_one_ranks_share_is_refused(ranks, options):
    with pytest.raises(RankFailed, match="ZeroRedundancyOptimizer this optimizer has only one"):
        ranks(2).run(train, ADAMW, ddp, job=ZeroJob, **options)
    with pytest.raises(RankFailed, match="FullyShardedDataParallel this optimizer has only one"):
        ranks(2).run(build_on_fsdp1, **options)


def train_in_backward(spread):
    job = Job(ADAMW, spread)
    fused_optim.step_in_backward(job.opt, bucket_bytes=256)
    for step in range(STEPS):
        job.loss(step).backward()
        job.opt.zero_grad()
    return job.outcome()


def test_step_in_backward_equals_the_ordinary_loop_under_fsdp2(ranks):
    for got, want in zip(
        ranks(2).run(train_in_backward, fsdp2), ranks(2).run(train, ADAMW, fsdp2), strict=True
    ):
        assert got.bits() == want.bits()


def test_step_in_backward_is_refused_under_ddp(ranks):
    with pytest.raises(RankFailed, match="before it is reduced"):
        ranks(2).run(train_in_backward, ddp)


class WideJob:
    """Shards large enough for 8-bit codes, which on three ranks only some still are."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = fully_shard(nn.Linear(123, 100).bfloat16(), mesh=mesh())
        options = {"master_weights": True, "state_dtype": torch.int8, "ema_decay": 0.9}
        self.opt = fused_optim.AdamW(self.model.parameters(), **options)

    def train(self, seeds):
        for seed in seeds:
            inputs = torch.randn(4, 123, generator=torch.Generator().manual_seed(seed))
            self.opt.zero_grad()
            self.model(inputs.bfloat16()).square().mean().backward()
            self.opt.step()
        saved = contents(self)
        entries = saved["model"] | saved["optimizer"]["state"]["weight"]
        return {key: (t.full_tensor() if t.dim() else t).clone() for key, t in entries.items()}


def save_wide(folder):
    job = WideJob()
    when_saved = job.train(range(3))
    assert local(job.opt.state[job.model.weight]["exp_avg"]).codes.dtype == torch.int8
    dcp.save(contents(job), checkpoint_id=folder)
    return when_saved, job.train([3, 4])


def resume_wide(folder):
    job = WideJob()
    target = contents(job)
    dcp.load(target, checkpoint_id=folder)
    set_state_dict(
        job.model, job.opt, model_state_dict=target["model"], optim_state_dict=target["optimizer"]
    )
    return job.train([]), job.train([3, 4])


@cases("size", [1, 2, 3])
def test_int8_state_and_master_bits_save_and_reshard(ranks, tmp_path, size):
    (when_saved, later), _ = ranks(2).run(save_wide, tmp_path)
    for loaded, resumed in ranks(size).run(resume_wide, tmp_path):
        assert loaded.keys() == when_saved.keys() >= {"exp_avg", "master_bits", "ema"}
        for key in loaded.keys() - {"exp_avg", "exp_avg_sq"}:
            assert bits(loaded[key]) == bits(when_saved[key]), key
        # In another block, a value may fall outside the range of its codes.
        for key, span in [("exp_avg", 2**-15), ("exp_avg_sq", 2**-31)]:
            assert (loaded[key] - when_saved[key]).abs().max() <= span * when_saved[key].abs().max()
        if size == 2:
            assert all(bits(resumed[key]) == bits(later[key]) for key in later)
        torch.testing.assert_close(resumed["ema"], later["ema"], rtol=0, atol=5e-4)  # lr / 2
