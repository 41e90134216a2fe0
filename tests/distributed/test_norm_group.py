"""The norm where ranks hold different parameters."""

import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import fused_optim
from fused_optim._distributed import agreement
from tests.algorithms import BY_NAME
from tests.distributed.pool import RankFailed
from tests.distributed.training import Job, ZeroJob, alone, ddp, fsdp2, mesh, new_model, train
from tests.harness import cases

ADAMW = BY_NAME["adamw"]
MAX_NORM = 0.05


def step_a_stage(grads, norm_group=None, **options):
    """Returns the last norm and the skipped steps, or the step that raised and its message."""
    agreement.PATIENCE_SECONDS = 0.05  # the barrier below keeps the ranks in step
    stage = nn.Parameter(torch.zeros(4))
    group = dist.group.WORLD if norm_group == "world" else norm_group
    opt = fused_optim.SGD([stage], norm_group=group, **options or {"max_grad_norm": 1.0})
    for step, by_rank in enumerate(grads, 1):
        stage.grad = torch.full((4,), float(by_rank[dist.get_rank()]))
        dist.barrier()
        try:
            opt.step()
        except RuntimeError as error:
            return step, str(error)
    assert pickle.loads(pickle.dumps(opt)).norm_group == (group if group == "local" else None)
    return opt.grad_norm.item(), opt.skipped_steps


@cases(("norm_group", "norms"), [("world", [5, 5]), ("local", [3, 4])])
def test_stages_of_a_pipeline(ranks, norm_group, norms):
    assert ranks(2).run(step_a_stage, [(1.5, 2)] * 6, norm_group) == [(n, 0) for n in norms]


def test_replicas_in_a_norm_group_all_stop_on_one_step(ranks):
    grads = [(0, 0), (torch.nan, torch.nan), (1, 1), (2, 2), (3, 3)]
    for stopped_on, message in ranks(2).run(step_a_stage, grads, "world", skip_nonfinite=True):
        assert stopped_on == 4
        assert "Leave out norm_group" in message


@cases("grads", [[(2.5, 2.5)] * 3, [(1, 2), (1, 1), (2.5, 2.5)]])
def test_stages_whose_norms_happen_to_tie_go_on(ranks, grads):
    assert ranks(2).run(step_a_stage, grads, "world") == [(pytest.approx(50**0.5), 0)] * 2


def test_a_nan_on_one_stage_skips_the_step_on_all(ranks):
    grads = [(1, torch.nan), (1.5, 2)]
    assert ranks(2).run(step_a_stage, grads, "world", skip_nonfinite=True) == [(5, 1)] * 2


@cases(
    ("grads", "step"),
    [
        ([(1, 1, 2)] * 5, 4),
        ([(0, 0, 0)] + [(3, 4, 4)] * 5, 4),
        ([(5, torch.nan, 5)] * 5, 4),
        ([(torch.inf,) * 3] * 4 + [(6, 7, 8)] * 5, 8),
    ],
)
def test_ranks_that_differ_unannounced_all_stop_on_one_step(ranks, grads, step):
    for stopped_on, message in ranks(3).run(step_a_stage, grads, skip_nonfinite=True):
        assert stopped_on == step
        assert "norm_group" in message
    ranks(3).close()  # its store holds the disagreement


def train_beside_a_private_optimizer():
    agreement.PATIENCE_SECONDS = 0.05
    job = Job(ADAMW, ddp, max_grad_norm=MAX_NORM)
    probe = nn.Parameter(torch.zeros(3))
    private = fused_optim.SGD([probe], max_grad_norm=1.0)
    for step in range(6):
        if job.rank == 0:
            probe.grad = torch.ones(3)
            private.step()
        job.train([step])
    return job.outcome().bits()


def test_ddp_goes_on_beside_an_optimizer_that_only_one_rank_has(ranks):
    first, second = ranks(2).run(train_beside_a_private_optimizer)
    assert first == second


def clip_over_the_world(spread, job=Job):
    job = job(ADAMW, spread, max_grad_norm=MAX_NORM, norm_group=dist.group.WORLD)
    outcome = job.train()
    if isinstance(job, ZeroJob):
        job.opt.consolidate_state_dict()
        assert job.rank != 0 or pickle.dumps(job.opt.state_dict())
    return outcome


@cases(("spread", "job"), [(ddp, ZeroJob), (fsdp2, Job)])
def test_norm_group_counts_each_gradient_once(ranks, spread, job):
    want = train(ADAMW, alone, max_grad_norm=MAX_NORM)
    for outcome in ranks(2).run(clip_over_the_world, spread, job):
        outcome.assert_close_to(want, ["weights"])


def resume_zero_with_clipping():
    job = ZeroJob(ADAMW, ddp)
    job.train([0])
    job.opt.param_groups[0]["max_grad_norm"] = 1.0  # as a checkpoint would
    job.train([1])


def wrap_in_fsdp1_later(norm_group=None):
    model = new_model(torch.float32)
    opt = fused_optim.AdamW(model.parameters(), max_grad_norm=1.0)
    opt.norm_group = norm_group and dist.group.WORLD
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    model(torch.ones(2, 5)).sum().backward()
    opt.step()
    return opt.grad_norm.item(), model.clip_grad_norm_(torch.inf).item()


@cases("job", [resume_zero_with_clipping, wrap_in_fsdp1_later])
def test_share_that_the_constructor_could_not_see(ranks, job):
    with pytest.raises(RankFailed, match=r"only one rank's share.*norm_group"):
        ranks(2).run(job)


def test_norm_group_under_fsdp1(ranks):
    for got, want in ranks(2).run(wrap_in_fsdp1_later, "world"):
        assert got == pytest.approx(want)


def norm_of(params, **options):
    opt = fused_optim.SGD(params, max_grad_norm=1.0, **options)
    opt.step()
    return opt.grad_norm.item()


def norm_of_a_partial_parameter():
    param = nn.Parameter(DTensor.from_local(torch.zeros(4), mesh(), [Partial()]))
    param.grad = DTensor.from_local(torch.full((4,), 1.0 + dist.get_rank()), mesh(), [Partial()])
    return norm_of([param])


def test_partial_parameter(ranks):
    assert ranks(2).run(norm_of_a_partial_parameter) == [6, 6]


def norm_over_two_meshes():
    params = []
    for members, value in [([0, 1], 1.5), ([2], 2.0)]:
        own_mesh = DeviceMesh("cpu", members)
        params.append(nn.Parameter(distribute_tensor(torch.zeros(4), own_mesh, [Shard(0)])))
        params[-1].grad = distribute_tensor(torch.full((4,), value), own_mesh, [Shard(0)])
    return norm_of(params, norm_group=dist.group.WORLD)


def test_rank_outside_a_parameters_mesh(ranks):
    assert ranks(3).run(norm_over_two_meshes) == [5, 5, 5]


def test_wrapper_that_steps_one_group_at_a_time_is_refused():
    """As DeepSpeed does."""
    opt = fused_optim.Adam(
        [{"params": [nn.Parameter(torch.ones(2))]} for _ in range(2)], max_grad_norm=1
    )
    groups = [{**group, "params": [torch.ones(2)]} for group in opt.param_groups]

    def train():
        for group in groups * 2:
            opt.param_groups, group["params"][0].grad = [group], torch.ones(2)
            opt.step()

    with pytest.raises(RuntimeError, match="one group at a time"):
        train()


@cases("norm_group", ["world", 0, True])
def test_invalid_norm_group(norm_group):
    params = [nn.Parameter(torch.ones(2))]
    with pytest.raises(ValueError, match="norm_group"):
        fused_optim.SGD(params, norm_group=norm_group)
    with pytest.raises(ValueError, match="norm_group"):
        fused_optim.SGD([{"params": params, "norm_group": norm_group}])
