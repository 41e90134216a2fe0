"""The committed checkpoints of earlier versions still load and continue."""

import copy
import itertools

import pytest
import torch
from torch import nn

import fused_optim
from tests.fixtures.formats import FOLDER, FORMATS, write_missing
from tests.harness import assert_close, buffer_keys, cases


def read(path):
    return torch.load(path, weights_only=True)


@pytest.fixture(params=FORMATS, ids=str)
def state_format(request):
    return request.param


@pytest.fixture
def resumed(state_format, device):
    """Each record with its optimizer, built with default settings so that they must be loaded."""
    found = {}
    for name, record in read(state_format.path()).items():
        params = [nn.Parameter(weights.to(device)) for weights in record["weights"]]
        opt = getattr(fused_optim, record["class_name"])(params, **state_format.options)
        opt.load_state_dict(record["checkpoint"])
        found[name] = record, opt
    assert found
    return found


def test_every_fixture_has_its_row():
    assert set(FOLDER.glob("*.pt")) == {state_format.path() for state_format in FORMATS}


def test_fixture_loads_whole(state_format, resumed):
    for name, record in read(state_format.path()).items():
        got, want = resumed[name][1].state_dict(), record["checkpoint"]
        torch.testing.assert_close(got["state"], want["state"], rtol=0, atol=0, check_device=False)
        for group, saved in zip(resumed[name][1].param_groups, want["param_groups"], strict=True):
            assert (group | {"params": saved["params"]}).items() >= saved.items(), name


def step_with(opt, grads):
    """Returns the new weights."""
    params = opt.param_groups[0]["params"]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.to(param.device)
    opt.step()
    return params


def with_every_rounding(opt):
    """Copies in which each bfloat16 buffer is as it was, or at one of the two next numbers."""
    keys = buffer_keys(next(iter(opt.state.values()), {}))
    for moves in itertools.product([-1, 0, 1], repeat=len(keys)):
        other = copy.deepcopy(opt)
        for state, (key, move) in itertools.product(
            other.state.values(), zip(keys, moves, strict=True)
        ):
            state[key].view(torch.int16).add_(move)
        yield other


def test_fixture_continues_to_the_recorded_weights(state_format, resumed):
    for name, (record, opt) in resumed.items():
        first, second = record["later_grads"]
        step_with(opt, first)
        # Float32 weights show how narrow state was rounded, and the noise differs between versions.
        shows_noise = state_format.name == "bfloat16_state"
        ends = [step_with(o, second) for o in (with_every_rounding(opt) if shows_noise else [opt])]
        for want, *candidates in zip(record["later_weights"], *ends, strict=True):
            got = torch.stack(candidates).detach().cpu()
            nearest = (got - want).abs().argmin(0, keepdim=True)
            assert_close(got.gather(0, nearest)[0], want, name)


@cases(("existing", "missing"), [FORMATS[:2]])
def test_writer_adds_what_is_missing_and_overwrites_nothing(existing, missing, tmp_path):
    existing.path(tmp_path).write_text("from an earlier version")
    write_missing([existing, missing], tmp_path)
    assert existing.path(tmp_path).read_text() == "from an earlier version"
    assert read(missing.path(tmp_path)).keys() == {
        algorithm.name for algorithm in missing.algorithms
    }


def test_optimizer_that_was_pickled_whole_continues():
    """Version 0.1.0 wrote it, with every option and one skipped step."""
    record = torch.load(FOLDER / "whole_optimizer.pickle", weights_only=False)
    opt, (param,) = record["optimizer"], record["optimizer"].param_groups[0]["params"]
    assert type(opt) is fused_optim.AdamW
    assert (opt.skipped_steps, opt.grad_norm) == (1, record["grad_norm"])
    torch.testing.assert_close(opt.state_dict()["state"], record["state"], rtol=0, atol=0)
    param.grad = record["later_grad"]
    opt.step()
    assert_close(param, record["later_weights"])
