"""A rule's sums across ranks, through Lamb."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fused_optim
from tests.algorithms import BY_NAME, WITH_SUMS
from tests.distributed.training import Job, alone, ddp, fsdp2, local, replicated, train
from tests.harness import cases, only
from tests.layouts import with_gaps

LAMB = BY_NAME["lamb"]


def hybrid(model):
    grid = init_device_mesh("cpu", (1, dist.get_world_size()), mesh_dim_names=("copy", "shard"))
    return fully_shard(model, mesh=grid)


@only(WITH_SUMS)
@cases("spread", [ddp, fsdp2, hybrid, replicated])
@cases("size", [2, 3])
def test_training_equals_one_process(ranks, algorithm, spread, size):
    want = train(algorithm, alone, max_grad_norm=0.05)
    for outcome in ranks(size).run(train, algorithm, spread, max_grad_norm=0.05):
        outcome.assert_close_to(want)


def collectives_when_one_rank_stages():
    job = Job(LAMB, fsdp2)
    job.train([0])
    job.opt.zero_grad()
    job.loss(1).backward()
    if job.rank == 1:
        state = job.opt.state[job.params[2]]["exp_avg"]
        state._local_tensor = with_gaps(local(state))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        job.opt.step()
    return all_reduce.call_count, job.outcome()


def test_one_collective_serves_all_tensors_whatever_a_rank_stages(ranks):
    for count, outcome in ranks(2).run(collectives_when_one_rank_stages):
        assert count == 1
        outcome.assert_close_to(Job(LAMB).train(range(2)))


def train_in_backward(bucket_bytes):
    job = Job(LAMB, fsdp2)
    fused_optim.step_in_backward(job.opt, bucket_bytes=bucket_bytes)
    return job.train().bits()


@cases("bucket_bytes", [10, 330])
def test_ranks_with_uneven_shards_fill_their_buckets_alike(ranks, bucket_bytes):
    want = [outcome.bits() for outcome in ranks(2).run(train, LAMB, fsdp2)]
    assert ranks(2).run(train_in_backward, bucket_bytes) == want


def resume_through_dcp(name, form):
    first, second = (Job(BY_NAME[name], fsdp2, torch.bfloat16) for _ in range(2))
    first.train()
    options = dsd.StateDictOptions(**form)
    weights, state = copy.deepcopy(dsd.get_state_dict(first.model, first.opt, options=options))
    dsd.set_state_dict(
        second.model, second.opt, model_state_dict=weights, optim_state_dict=state, options=options
    )
    return [job.train([8, 9]).bits() for job in (first, second)]


@cases("name", ["lamb", "nadam"])
@cases("form", [{}, {"flatten_optimizer_state_dict": True}, {"full_state_dict": True}])
def test_counts_in_groups_and_scalars_resume(ranks, name, form):
    for unbroken, resumed in ranks(2).run(resume_through_dcp, name, form):
        assert resumed == unbroken
