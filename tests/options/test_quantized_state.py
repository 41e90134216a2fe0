"""Other code reads and writes 8-bit state under torch's keys."""

import copy

import pytest
import torch
from torch import nn

from tests.algorithms import BY_NAME
from tests.harness import bits, cases, pickled
from tests.options.formats import assert_same_future, saved_states, started

ADAM = BY_NAME["adam"]
SHAPE = (96, 96)


def trained(device):
    run = started(ADAM, device, shapes=[SHAPE], state_dtype=torch.int8)
    run.step(2)
    return run, run.opt.state[run.params[0]]


READS = {
    "sum": lambda t: t.float().sum(),
    "rows": lambda t: t[torch.arange(0, 96, 3)],
    "view of a view": lambda t: t.t()[3:40:2, 5] * 2,
    "chunks": lambda t: torch.cat(t.chunk(3)[::-1]),
    "bits": lambda t: t.view(torch.int16),
    "list": lambda t: torch.tensor(t.tolist()),
    "on the host": lambda t: t.cpu(),
    "zeros": torch.zeros_like,
    "copied view": lambda t: copy.deepcopy(t[1]),
    "pickled view": lambda t: pickled(t[1]),
}


@cases("read", READS)
def test_reads_as_its_checkpoint(device, read):
    run, state = trained(device)
    held, before = state["exp_avg"], run.stored_bits()
    assert bits(READS[read](held)) == bits(READS[read](saved_states(run.opt)[0]["exp_avg"]))
    assert run.stored_bits() == before
    assert state["exp_avg"] is held


def assign_data(tensor):
    tensor.data = torch.ones_like(tensor)


# Each leaves values that 8 bits hold exactly.
WRITES = {
    "zero": lambda t: t.zero_(),
    "mask": lambda t: t.mul_(torch.arange(96, device=t.device) % 2),
    "row": lambda t: t.__setitem__(3, 0),
    "by condition": lambda t: t.__setitem__(t > 0, 0),
    "view of the data": lambda t: t.data.view(-1)[100:200].neg_(),
    "as out": lambda t: torch.mul(t, 2, out=t),
    "foreach": lambda t: torch._foreach_mul_([t], 0.5),
    "data": assign_data,
}


@cases("write", WRITES)
def test_write_in_place_reaches_the_kernel(device, write):
    (run, state), (other, _) = trained(device), trained(device)
    checkpoint, codes = other.opt.state_dict(), state["exp_avg"].codes
    for target in (state, checkpoint["state"][0]):
        WRITES[write](target["exp_avg"])
    other.opt.load_state_dict(checkpoint)
    assert state["exp_avg"].codes is codes
    assert_same_future(run, other)


@cases("replace", [torch.zeros_like, lambda t: t.t(), lambda t: t.float() * 4])
def test_assigned_tensor_is_the_truth(device, replace):
    (run, state), (other, _) = trained(device), trained(device)
    state["exp_avg"] = replace(state["exp_avg"])
    checkpoint = run.opt.state_dict()
    want = replace(saved_states(other.opt)[0]["exp_avg"])
    assert torch.equal(checkpoint["state"][0]["exp_avg"], want)
    other.opt.load_state_dict(copy.deepcopy(checkpoint))
    assert_same_future(run, other)
    assert state["exp_avg"].codes.element_size() == 1


@cases(
    "keep",
    [torch.arange(0, 96, 2), slice(8, 80), slice(4)],
)
def test_rows_can_be_pruned(device, keep):
    run, old = trained(device)
    want = {key: value[keep] for key, value in saved_states(run.opt)[0].items() if key != "step"}
    fewer = nn.Parameter(run.params[0].detach()[keep].clone())
    other = started(ADAM, device, shapes=[fewer.shape], state_dtype=torch.int8)
    other.params[0].data.copy_(fewer)
    other.opt.state[other.params[0]] = {"step": old["step"].clone(), **want}
    run.opt.state = {fewer: {key: v if key == "step" else v[keep] for key, v in old.items()}}
    run.opt.param_groups[0]["params"] = [fewer]
    assert_same_future(run, other)


@pytest.mark.cuda
def test_offloaded_state_stays_in_8_bits():
    (run, state), (other, _) = trained("cuda"), trained("cuda")
    for device in ("cpu", "cuda"):
        state.update({key: value.to(device) for key, value in state.items()})
        assert state["exp_avg"].codes.device.type == device
    assert_same_future(run, other)


@cases("reshape", [lambda t: t.t_(), lambda t: setattr(t, "data", torch.zeros(3))])
def test_shape_cannot_change_in_place(reshape):
    with pytest.raises(RuntimeError, match="8-bit state"):
        reshape(trained("cpu")[1]["exp_avg"])
