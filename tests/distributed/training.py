"""One small training job, which comes to the same result however it is spread over ranks."""

import functools
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_module
from torch.nn.parallel import DistributedDataParallel

from fused_optim._slow_path import fallback, plan
from tests.harness import TOLERANCE, assert_close, bits, snapshot

STEPS = 4
LATER_STEPS = range(STEPS, STEPS + 2)
BATCH_SIZE = 12  # one, two and three ranks get equal shares
INPUTS = 5
# Ranks add up a gradient in another order, and the adaptive rules magnify the difference.
ACROSS_RANKS = TOLERANCE | {torch.float32: {"rtol": 1e-4, "atol": 2e-5}}


@functools.cache
def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def new_model(dtype):
    """Neither two nor three ranks divide 37 rows, and all but rank 0 get none of the last layer."""
    torch.manual_seed(0)
    layers = [nn.Linear(INPUTS, 37), nn.Tanh(), nn.Linear(37, 4), nn.Tanh(), nn.Linear(4, 1)]
    return nn.Sequential(*layers).to(dtype)


def alone(model):
    return model


def ddp(model):
    return DistributedDataParallel(model)


def ddp_bucket_views(model):
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def fsdp2(model):
    for layer in (model[0], model[2]):
        fully_shard(layer, mesh=mesh())
    return fully_shard(model, mesh=mesh())


def replicated(model):
    """Replicated DTensors meet a sharded batch, so each rank's gradient is a partial sum."""

    def shard_batch(_, inputs, mesh):
        return DTensor.from_local(inputs[0], mesh, [Shard(0)])

    def own_outputs(_, outputs, mesh):
        outputs = outputs.redistribute(placements=[Shard(0)]).to_local()
        outputs.register_hook(lambda grad: grad / mesh.size())  # the sum is then a mean
        return outputs

    return distribute_module(model, mesh(), input_fn=shard_batch, output_fn=own_outputs)


def local(tensor):
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor


def unsharded(entries):
    """Like `full_tensor()` on every value, but in one collective, which is much quicker."""
    copies = [{key: snapshot(local(value)) for key, value in entry.items()} for entry in entries]
    sharded = [
        (index, key)
        for index, entry in enumerate(entries)
        for key, value in entry.items()
        if isinstance(value, DTensor) and value.placements[-1] == Shard(0)
    ]
    if sharded:
        by_rank = [None] * mesh().size()
        dist.all_gather_object(by_rank, copies)
        for index, key in sharded:
            copies[index][key] = torch.cat([shards[index][key] for shards in by_rank])
    return copies


@dataclass
class Outcome:
    """What one rank ends with. `tensors` has each parameter's weights and state, unsharded."""

    tensors: list[dict[str, torch.Tensor]]
    local_sizes: list[int]
    steps_helped_by_python: list[int]
    steps_in_torch_code: list[int]

    def bits(self):
        return [{key: (t.dtype, bits(t)) for key, t in entry.items()} for entry in self.tensors]

    def weight_bits(self):
        return [bits(entry["weights"]) for entry in self.tensors]

    def assert_close_to(self, other, keys=None):
        for index, (got, want) in enumerate(zip(self.tensors, other.tensors, strict=True)):
            assert keys or got.keys() == want.keys(), f"state keys of parameter {index}"
            tolerance = ACROSS_RANKS[want["weights"].dtype]
            for key in keys or want:
                assert_close(got[key], want[key], f"{key} {index}", tolerance)


class Job:
    """A model, spread over the ranks by `spread`, with its optimizer and a stream of batches."""

    def __init__(self, algorithm, spread=alone, dtype=torch.float32, use_torch=False, **overrides):
        self.rank, self.size = (0, 1) if spread is alone else (dist.get_rank(), mesh().size())
        self.dtype = dtype
        self.model = spread(new_model(dtype))
        self.params = list(self.model.parameters())
        torch.manual_seed(self.rank)  # as in real jobs, so rounding cannot lean on torch's RNG
        self.opt = self.new_optimizer(algorithm, use_torch, overrides)
        self.steps_helped_by_python = []
        self.steps_in_torch_code = []

    def new_optimizer(self, algorithm, use_torch, overrides):
        return (algorithm.build_torch if use_torch else algorithm.build)(self.params, **overrides)

    def state_of(self, param):
        return self.opt.state.get(param, {})

    def loss(self, step):
        batch = torch.randn(BATCH_SIZE, INPUTS, generator=torch.Generator().manual_seed(step))
        inputs = batch.chunk(self.size)[self.rank]
        targets = inputs.sum(1, keepdim=True).sin()
        return nn.functional.mse_loss(self.model(inputs.to(self.dtype)).float(), targets)

    def step(self, step):
        self.loss(step).backward()
        self.opt.step()

    def train(self, steps=range(STEPS)):
        for step in steps:
            self.opt.zero_grad()
            with (
                mock.patch.object(plan, "complete", wraps=plan.complete) as python_help,
                mock.patch.object(fallback, "step", wraps=fallback.step) as torch_code,
            ):
                self.step(step)
            self.steps_helped_by_python += [step] * python_help.called
            self.steps_in_torch_code += [step] * torch_code.called
        return self.outcome()

    def outcome(self):
        return Outcome(
            unsharded([{"weights": param, **self.state_of(param)} for param in self.params]),
            [local(param).numel() for param in self.params],
            list(self.steps_helped_by_python),
            list(self.steps_in_torch_code),
        )


class ZeroJob(Job):
    """Each rank keeps the state of only some parameters."""

    def new_optimizer(self, algorithm, use_torch, overrides):
        # Only the ranks need this import, which is slow and warns.
        from torch.distributed.optim import ZeroRedundancyOptimizer

        chosen = algorithm.torch_class if use_torch else algorithm.fused_class
        return ZeroRedundancyOptimizer(self.params, chosen, **algorithm.settings | overrides)

    def state_of(self, param):
        return self.opt.optim.state.get(param, {})


def train(*args, job=Job, **kwargs):
    return job(*args, **kwargs).train()
