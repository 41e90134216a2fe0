"""A tensor can stay the same object while its memory moves, so no address may be cached."""

import torch
from torch import nn

from tests.algorithms import with_buffers
from tests.harness import buffer_keys, cases, only


def move_by_assignment(run, tensor):
    run.retire(tensor)
    tensor.data = tensor.detach() * 2


def move_by_set(run, tensor):
    run.retire(tensor)
    with torch.no_grad():
        tensor.set_(tensor * 2)


def move_by_swap(run, tensor):
    run.retire(tensor)
    doubled = tensor.detach() * 2
    is_param = isinstance(tensor, nn.Parameter)
    torch.utils.swap_tensors(tensor, nn.Parameter(doubled) if is_param else doubled)


def move_by_freeing_storage(run, tensor):
    """Offloading: the tensor and storage objects survive, the address does not."""
    saved, storage = tensor.detach().clone(), tensor.untyped_storage()
    address, size = storage.data_ptr(), storage.nbytes()
    for _ in range(8):
        storage.resize_(0)
        run.retire(torch.full_like(saved, 7))  # likely takes over the freed block
        storage.resize_(size)
        if storage.data_ptr() != address:
            break
    tensor.data.copy_(saved)


def move_to_shared_memory(run, tensor):
    tensor.share_memory_()
    run.retire(torch.full_like(tensor, 7))


GRADIENT_MOVES = [move_by_assignment, move_by_set, move_by_freeing_storage, move_to_shared_memory]
MOVES = [*GRADIENT_MOVES, move_by_swap]  # torch cannot swap a gradient


@cases("move", MOVES)
def test_parameter_memory_moves(pair, move):
    for run in pair:
        run.warm_up()
        move(run, run.params[1])
        run.step(2)
    pair.check()


@only(with_buffers(), "pair")
@cases("move", MOVES)
def test_state_memory_moves(pair, move):
    for run in pair:
        run.warm_up()
        state = run.opt.state[run.params[1]]
        for key in sorted(buffer_keys(state), reverse=True):  # a mean after its square
            run.step(2)
            move(run, state[key])
        run.step(2)
    pair.check()


@cases("move", GRADIENT_MOVES)
def test_gradient_memory_moves(pair, move):
    for run in pair:
        run.warm_up()
        run.apply()
        move(run, run.params[1].grad)
        run.params[1].grad.neg_()
        run.apply()
    pair.check()
