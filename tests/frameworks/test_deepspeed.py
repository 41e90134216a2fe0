"""DeepSpeed's ZeRO on the CPU, with two ranks. DeepSpeed is in no extra, and is slow to import."""

import importlib.util
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fused_optim
from fused_optim.integrations.transformers import attach
from tests.distributed.conftest import ranks  # noqa: F401
from tests.frameworks.conftest import reset_accelerate
from tests.harness import cases
from tests.regression import batches, loss_of, new_model

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")

SETTINGS = {"lr": 1e-2, "eps": 1e-2}  # with a large eps, Adam notices a wrong clipping factor


def in_groups(model, count):
    params = list(model.parameters())
    return [{"params": params[index::count]} for index in range(count)]


def in_a_launched_rank():
    rank = str(dist.get_rank())
    # For good: these ranks serve this file alone.
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", DS_ACCELERATOR="cpu")
    # DeepSpeed would compile an all-reduce of its own.
    return mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None)


def config_for(stage, offload, dtype=torch.float32):
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero | ({"offload_optimizer": {"device": "cpu"}} if offload else {}),
    }


def new_engine(stage, groups=1, offload=False, dtype=torch.float32, kind=None, **options):
    if options.get("norm_group"):
        options["norm_group"] = dist.group.WORLD
    model, config = new_model(dtype), config_for(stage, offload, dtype)
    opt = (kind or fused_optim.AdamW)(in_groups(model, groups), **SETTINGS, **options)
    with in_a_launched_rank():
        import deepspeed

        return deepspeed.initialize(model=model, optimizer=opt, config=config)[0]


def train(engine, steps, dtype=torch.float32):
    """Returns the outputs afterwards, since stage 3 leaves no whole weight."""
    for batch in batches(dtype)[steps]:
        engine.backward(loss_of(engine, [part.chunk(2)[dist.get_rank()] for part in batch]))
        engine.step()
    with torch.no_grad():
        return engine(batch[0])


def train_alone(model, opt):
    for batch in batches():
        loss_of(model, batch).backward()
        opt.step()
        opt.zero_grad()
    return model(batch[0]).detach()


def follow_the_ordinary_loop(folder, stage, groups, offload, options):
    model = new_model()
    opt = fused_optim.AdamW(
        in_groups(model, groups), **SETTINGS, **options | {"norm_group": "local"}
    )
    want = train_alone(model, opt)
    straight, resumed = (new_engine(stage, groups, offload, **options) for _ in range(2))
    train(straight, slice(5))
    straight.save_checkpoint(folder)
    resumed.load_checkpoint(folder)
    outputs = train(straight, slice(5, None))
    torch.testing.assert_close(outputs, want)
    assert torch.equal(train(resumed, slice(5, None)), outputs)


@cases(("stage", "offload"), [(0, False), (1, False), (2, False), (2, True), (3, False), (3, True)])
@cases(("groups", "options"), [(2, {}), (1, {"max_grad_norm": 0.1, "skip_nonfinite": True})])
def test_follows_the_ordinary_loop_and_resumes(ranks, tmp_path, stage, offload, groups, options):  # noqa: F811
    options = options | {"norm_group": True} if options and stage else options
    ranks(2).run(follow_the_ordinary_loop, str(tmp_path), stage, groups, offload, options)


def follow_torch_in_bfloat16(stage, offload):
    dtype = torch.bfloat16
    ours, theirs = (
        train(new_engine(stage, 2, offload, dtype, kind), slice(3), dtype)
        for kind in (fused_optim.AdamW, torch.optim.AdamW)
    )
    torch.testing.assert_close(ours, theirs)


@cases(("stage", "offload"), [(0, False), (2, True), (3, True)])
def test_bfloat16_follows_torch(ranks, stage, offload):  # noqa: F811
    ranks(2).run(follow_torch_in_bfloat16, stage, offload)


def average_at_stage_0():
    engine, model = new_engine(0, ema_decay=0.8), new_model()
    train(engine, slice(None))
    opt = fused_optim.AdamW(model.parameters(), **SETTINGS, ema_decay=0.8)
    train_alone(model, opt)
    torch.testing.assert_close(
        engine.basic_optimizer.ema_state_dict(engine.module), opt.ema_state_dict(model)
    )


def test_stage_0_has_the_average(ranks):  # noqa: F811
    ranks(2).run(average_at_stage_0)


def start_in_backward(stage):
    with pytest.raises(RuntimeError, match="step_in_backward cannot be right"):
        fused_optim.step_in_backward(new_engine(stage).basic_optimizer)


@cases("stage", [0, 2])
def test_step_in_backward_is_refused(ranks, stage):  # noqa: F811
    ranks(2).run(start_in_backward, stage)


def train_and_average(stage, options, message):
    engine = new_engine(stage, **options)
    with pytest.raises(RuntimeError, match=message):  # noqa: PT012
        train(engine, slice(5))
        engine.basic_optimizer.ema_state_dict(engine.module)


@cases(
    ("stage", "options", "message"),
    [
        (0, {"max_grad_norm": 0.1, "norm_group": True}, "Leave out norm_group"),
        (1, {"max_grad_norm": 0.1}, "Pass norm_group"),
        (2, {"max_grad_norm": 0.1, "norm_group": True, "groups": 2}, "gradient_clipping"),
        (2, {"kind": fused_optim.Lamb, "max_grad_norm": None}, "flat shares"),
        (3, {"kind": fused_optim.Lamb, "max_grad_norm": None, "groups": 2}, "flat shares"),
        (3, {"ema_decay": 0.9}, "cannot reach the model"),
    ],
)
def test_what_cannot_be_right_is_refused(ranks, stage, options, message):  # noqa: F811
    ranks(2).run(train_and_average, stage, options, message)


def follow_trainers_own(folder):
    from tests.frameworks.tiny_gpt import assert_same, logged, new_trainer, weights

    def make(**config):
        reset_accelerate()
        config = config_for(2, offload=True) | config
        return new_trainer(folder, deepspeed=config, use_cpu=False)

    with in_a_launched_rank():
        auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
        (theirs := make(**auto)).train()
        attach(ours := make(**auto))
        ours.train()
        assert type(ours.deepspeed.basic_optimizer) is fused_optim.AdamW
        assert_same(weights(ours.model), weights(theirs.model), 1e-5)
        assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)
        with pytest.raises(ValueError, match=r"ema_decay.*FSDP2"):
            attach(make(), ema_decay=0.9)
        with pytest.raises(ValueError, match="zero_force_ds_cpu_optimizer"):
            attach(make(zero_force_ds_cpu_optimizer=True))


def test_attach_leaves_the_clipping_to_deepspeed(ranks, tmp_path):  # noqa: F811
    pytest.importorskip("transformers")
    ranks(2).run(follow_trainers_own, tmp_path)
