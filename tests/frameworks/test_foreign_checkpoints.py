"""Moving a run from another library's AdamW to ours."""

import copy
import io

import pytest
import torch
from torch import nn

import fused_optim
from tests.explained import assert_on_the_kernels
from tests.harness import cases

SETTINGS = {"lr": 3e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}
INPUTS = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))


def new_model():
    """The first weight is large enough for every library to quantise its state."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 4))


def train(model, opt, steps):
    losses = []
    for _ in range(steps):
        loss = (model(INPUTS) - INPUTS[:, :4]).square().mean()
        loss.backward()
        opt.step()
        opt.zero_grad()
        losses.append(loss.item())
    return losses


def through_a_file(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_continues(build, tolerance, convert=lambda checkpoint: checkpoint, **options):
    """Our first update is theirs, which that of a fresh start is not."""
    model = new_model()
    theirs = build(model.parameters(), **SETTINGS)
    train(model, theirs, 6)
    checkpoint, start = convert(through_a_file(theirs.state_dict())), copy.deepcopy(model)

    def continued(model, opt):
        train(model, opt, 1)
        return (model[0].weight - start[0].weight).detach(), train(model, opt, 4)

    moved, restarted = copy.deepcopy(model), copy.deepcopy(model)
    ours = fused_optim.AdamW(moved.parameters(), **options)
    ours.load_state_dict(checkpoint)
    update, losses = continued(model, theirs)
    our_update, our_losses = continued(moved, ours)
    fresh_update, _ = continued(restarted, fused_optim.AdamW(restarted.parameters(), **SETTINGS))

    assert (our_update - update).norm() < tolerance * update.norm()
    assert (fresh_update - update).norm() > 0.3 * update.norm()
    # After that, their own rounding of the state takes them elsewhere.
    assert our_losses[0] == pytest.approx(losses[0], rel=1e-3)
    assert our_losses == sorted(our_losses, reverse=True)
    assert {float(state["step"]) for state in ours.state.values()} == {11}
    assert isinstance(ours.param_groups[0]["lr"], float)
    assert_on_the_kernels(ours)
    ours.load_state_dict(through_a_file(ours.state_dict()))


FORMATS = cases(("options", "tolerance"), [({}, 1e-4), ({"state_dtype": "int8"}, 0.05)])


@FORMATS
@cases("name", ["AdamW8bit", "AdamW32bit"])
def test_bitsandbytes(name, options, tolerance):
    assert_continues(getattr(pytest.importorskip("bitsandbytes").optim, name), tolerance, **options)


@FORMATS
@cases("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
@torch.compiler.set_stance("force_eager")
def test_torchao(name, options, tolerance):
    assert_continues(getattr(pytest.importorskip("torchao.optim"), name), tolerance, **options)


def in_apexs_form(checkpoint):
    """apex needs a GPU, so this follows the source of its FusedAdam."""
    (step,) = {int(state.pop("step")) for state in checkpoint["state"].values()}
    (group,) = checkpoint["param_groups"]
    kept = {name: group[name] for name in ("lr", "betas", "eps", "weight_decay", "params")}
    return checkpoint | {"param_groups": [kept | {"bias_correction": True, "step": step}]}


@FORMATS
def test_apex(options, tolerance):
    assert_continues(torch.optim.AdamW, tolerance, in_apexs_form, **options)


def bnb_checkpoint(scales, **left_out):
    """In the flat form of bitsandbytes' older releases."""
    codes, table = (torch.arange(3000) % 256).byte(), torch.linspace(0, 1, 256)
    state = {"step": 7}
    for n in "12":
        state |= {f"state{n}": codes, f"qmap{n}": table, f"absmax{n}": scales}
    state = {name: value for name, value in state.items() if name not in left_out}
    return {"state": {0: state}, "param_groups": [SETTINGS | {"eps": 1e-8, "params": [0]}]}


@cases(("blocks", "size"), [(12, 256), (2, 2048)])
def test_block_size_of_bitsandbytes_follows_from_the_scales(blocks, size):
    param, index = nn.Parameter(torch.zeros(3000)), torch.arange(3000)
    opt = fused_optim.Adam([param], decoupled_weight_decay=True)
    checkpoint = bnb_checkpoint(torch.arange(1.0, blocks + 1))
    opt.load_state_dict(checkpoint)
    want = index % 256 / 255 * (index // size + 1)
    torch.testing.assert_close(opt.state[param]["exp_avg_sq"], want)
    assert set(opt.state[param]) == {"step", "exp_avg", "exp_avg_sq"}
    assert opt.param_groups[0]["decoupled_weight_decay"]
    assert "state1" in checkpoint["state"][0]


@cases(
    ("checkpoint", "message"),
    [
        (bnb_checkpoint(torch.ones(5)), "a scale for each block"),
        (bnb_checkpoint(torch.ones(12), state2=None), "state of another optimizer"),
    ],
)
def test_checkpoint_of_bitsandbytes_that_does_not_fit(checkpoint, message):
    opt = fused_optim.AdamW([nn.Parameter(torch.zeros(3000))])
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(checkpoint)
    assert not opt.state


@cases(
    ("name", "our_way"),
    [("adam_w_mode", "AdamW for True"), ("optim_bits", "state_dtype"), ("is_paged", "offload")],
)
def test_their_arguments_get_our_way_to_say_it(name, our_way):
    with pytest.raises(TypeError, match=f"{name}.*{our_way}"):
        fused_optim.AdamW(new_model().parameters(), **{name: True})
