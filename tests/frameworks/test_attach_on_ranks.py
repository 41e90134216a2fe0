"""`attach` on two ranks, under DDP and FSDP2."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fused_optim._tensors import is_dtensor
from fused_optim.integrations.transformers import attach
from tests.distributed.conftest import ranks  # noqa: F401
from tests.frameworks.conftest import reset_accelerate
from tests.harness import cases

accelerate = pytest.importorskip("accelerate")
pytest.importorskip("transformers")

from tests.frameworks.tiny_gpt import (  # noqa: E402
    assert_same,
    logged,
    new_model,
    new_trainer,
    weights,
)


def trained(folder, fsdp, options, resume=None, dtype=torch.float32, **settings):
    """With `options` of None, Trainer's own AdamW trains."""
    reset_accelerate()
    rank = str(dist.get_rank())
    launcher = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with mock.patch.dict(os.environ, launcher | {"OMP_NUM_THREADS": "1"}):
        trainer = new_trainer(folder, new_model(dtype), gradient_accumulation_steps=2, **settings)
        if fsdp:  # Accelerate switches it on only for GPUs
            state = trainer.accelerator.state
            for shared in (state, accelerate.PartialState()):
                shared.distributed_type = accelerate.DistributedType.FSDP
            state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=2, state_dict_type=fsdp, auto_wrap_policy="transformer_based_wrap"
            )
            trainer.is_fsdp_enabled = True
        if options is not None:
            attach(trainer, **options)
        trainer.train(resume_from_checkpoint=resume and str(resume))
    assert all(map(is_dtensor, trainer.model.parameters())) == bool(fsdp)
    assert trainer.accelerator.is_fsdp2 == bool(fsdp)
    return trainer


def follow_trainers_own(folder, fsdp, options, settings):
    saves = {"save_strategy": "steps", "save_steps": 3}
    theirs = trained(folder, fsdp, None, **saves, **settings)
    for resume in (None, folder / "checkpoint-3"):
        ours = trained(folder, fsdp, options, resume, **settings)
        assert_same(weights(ours.model), weights(theirs.model), 1e-5)
        assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)


@pytest.mark.parametrize(
    ("fsdp", "options", "settings"),
    [
        (None, {}, {}),
        ("SHARDED_STATE_DICT", {}, {}),
        ("SHARDED_STATE_DICT", {"step_in_backward": True}, {"max_grad_norm": 0}),
    ],
)
def test_follows_and_takes_over_from_trainers_own(ranks, tmp_path, fsdp, options, settings):  # noqa: F811
    ranks(2).run(follow_trainers_own, tmp_path, fsdp, options, settings)


def keep_the_best_average_and_resume(folder, fsdp, dtype, options):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps"}
    settings |= {"save_steps": 2, "dtype": dtype}
    options |= {"ema_decay": 0.8}
    straight = trained(folder, fsdp, options, **settings)
    assert straight.evaluate()["eval_loss"] == logged(straight, "eval_loss")[2]

    # So that the choice is not the last checkpoint.
    _, earlier, last, _ = logged(straight, "eval_loss")
    best = {"load_best_model_at_end": True, "greater_is_better": earlier > last}
    resumed = trained(folder, fsdp, options, folder / "checkpoint-2", **settings, **best)
    assert logged(resumed, "loss") == logged(straight, "loss")
    assert logged(resumed, "eval_loss") == logged(straight, "eval_loss")[:3]
    assert resumed.state.best_global_step == 4
    assert resumed.evaluate()["eval_loss"] == resumed.state.best_metric


@cases(
    ("fsdp", "dtype", "options"),
    [
        (None, torch.float32, {}),
        ("SHARDED_STATE_DICT", torch.bfloat16, {"master_weights": True, "state_dtype": "int8"}),
        ("FULL_STATE_DICT", torch.float32, {"skip_nonfinite": True}),
    ],
)
def test_average_is_scored_and_saved_and_the_run_resumes(ranks, tmp_path, fsdp, dtype, options):  # noqa: F811
    ranks(2).run(keep_the_best_average_and_resume, tmp_path, fsdp, dtype, options)
