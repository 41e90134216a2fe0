"""Resuming, and what counts as the same run."""

import math
import multiprocessing
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import fused_optim
from reproduce import runs as runs_module
from reproduce.damage import DataError
from reproduce.description import Method
from reproduce.layers import Dropout
from reproduce.models import Classifier
from reproduce.runs import Runs
from reproduce.sfo import SFO
from reproduce.training import Training


def small(dropout=0.5):
    return Classifier(nn.Linear(6, 9), nn.ReLU(), Dropout(dropout), nn.Linear(9, 2))


ADAM = Method("Adam", small, fused_optim.Adam, lr=0.01, decay=True, minibatch=16)
WITH_SFO = Method("SFO", partial(small, 0), partial(SFO, parts=5), lr=None, whole_cost=True)


def examples(seed=0):
    inputs = torch.randn(100, 6, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs[:, 0] > 0).long()


def costs(folder, method=ADAM, epochs=4, seeds=1, data=0, prepare=None, device="cpu"):
    runs = Runs(folder, examples(data), prepare, torch.device(device))
    return runs.curves([method], epochs, seeds)[0].costs


@pytest.mark.parametrize("method", [ADAM, WITH_SFO], ids=["Adam", "SFO"])
def test_interrupted_run_resumes_to_the_same_bits(tmp_path, monkeypatch, trained, method):
    expected = costs(tmp_path / "whole", method)
    trained.clear()
    step = Training.step

    def interrupted(training, batch):
        if len(trained) == 2:
            raise KeyboardInterrupt
        return step(training, batch)

    with monkeypatch.context() as patch:
        patch.setattr(runs_module, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(Training, "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            costs(tmp_path, method)
    assert torch.equal(costs(tmp_path, method), expected)
    assert len(trained) == 4


def test_finished_epochs_are_never_trained_again(tmp_path, trained):
    first = costs(tmp_path)
    assert torch.equal(costs(tmp_path, replace(ADAM, name="Renamed")), first)
    assert torch.equal(costs(tmp_path, epochs=2), first[:, :2])
    assert len(trained) == 4
    longer = costs(tmp_path, epochs=5, seeds=2)
    assert torch.equal(longer[:1, :4], first)
    assert not torch.equal(longer[0], longer[1])
    assert len(trained) == 10


@pytest.mark.parametrize(
    "change",
    [
        {"method": replace(ADAM, lr=0.02)},
        {"method": replace(ADAM, decay=False)},
        {"method": replace(ADAM, minibatch=15)},
        {"method": replace(ADAM, dtype=torch.bfloat16)},
        {"method": replace(ADAM, model=partial(small, 0.2))},
        {"method": replace(ADAM, optimizer=fused_optim.Adamax)},
        {"method": replace(ADAM, optimizer=partial(fused_optim.Adam, betas=(0.5, 0.999)))},
        {"data": 1},
        {"prepare": nn.functional.normalize},
    ],
)
def test_other_settings_are_another_run(tmp_path, trained, change):
    assert not torch.equal(costs(tmp_path), costs(tmp_path, **change))
    assert len(trained) == 8


def test_edited_model_is_another_run(tmp_path, trained):
    for width in (3, 4):
        costs(tmp_path, replace(ADAM, model=lambda width=width: Classifier(nn.Linear(6, width))))
    assert len(trained) == 8


def test_torchs_class_is_not_taken_for_ours(tmp_path, trained):
    theirs = costs(tmp_path, replace(ADAM, optimizer=torch.optim.Adam))
    torch.testing.assert_close(costs(tmp_path), theirs, rtol=1e-5, atol=0)
    assert len(trained) == 8


def test_diverged_run_is_a_result(tmp_path, trained):
    method = replace(ADAM, optimizer=fused_optim.SGD, lr=1e30)
    for epochs in (4, 6):
        assert costs(tmp_path, method, epochs).mean(dim=2).tolist() == [[math.inf] * epochs]
    assert len(trained) == 1


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.99])
def test_cut_run_file_is_named_and_deleting_it_helps(tmp_path, share):
    expected = costs(tmp_path)
    [path] = tmp_path.glob("*.pt")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(DataError, match=f"{path.name} is damaged.*Delete it"):
        costs(tmp_path)
    path.unlink()
    assert torch.equal(costs(tmp_path), expected)


def test_step_size_decays_with_the_root_of_the_epoch():
    training = Training(ADAM, 0, *examples())
    for _ in range(4):
        training.epoch(int)
    assert training.optimizer.param_groups[0]["lr"] == 0.005


def test_whole_cost_is_that_of_all_examples():
    training = Training(WITH_SFO, 0, *examples())
    training.epoch(int)
    assert training.costs[0].item() == pytest.approx(training.model(*examples()).item())


def test_processes_share_a_folder(tmp_path):
    # A fork would inherit autograd's threads for the GPUs, which torch refuses.
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        shared = pool.map(partial(costs, seeds=4), [tmp_path] * 2)
    alone = costs(tmp_path / "alone", seeds=4)
    assert all(torch.equal(result, alone) for result in shared)


@pytest.mark.cuda
def test_graphs_follow_the_cpu_through_decay_and_resuming(tmp_path):
    method = replace(ADAM, model=partial(small, 0))
    costs(tmp_path, method, epochs=5, device="cuda")
    on_gpu = costs(tmp_path, method, epochs=10, device="cuda")
    torch.testing.assert_close(on_gpu, costs(tmp_path, method, epochs=10), rtol=1e-3, atol=1e-5)
