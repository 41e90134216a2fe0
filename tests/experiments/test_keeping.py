"""Finished runs in the repository."""

import json
import math
from dataclasses import replace

import pytest
import torch

import fused_optim
from reproduce import keeping
from reproduce.curves import coarsen
from reproduce.damage import DataError
from reproduce.experiments import EXPERIMENTS
from reproduce.keeping import KEPT, Kept
from reproduce.runs import Runs
from tests.experiments.test_runs import ADAM, examples


@pytest.fixture
def curve(tmp_path, monkeypatch):
    """Each machine has its own runs, and all share the kept ones."""
    monkeypatch.setattr(keeping, "POINTS", 12)

    def run(machine, method=ADAM, seeds=1, data=0, autocast=False, timed=False, **access):
        kept = Kept(tmp_path / "kept", **access)
        runs = Runs(tmp_path / machine, examples(data), None, torch.device("cpu"), autocast, kept)
        return runs.curves([method], 4, seeds, timed)[0]

    return run


def test_machines_add_to_each_others_runs(curve, trained):
    first = curve("first", autocast=True, write=True)
    second = curve("second", seeds=2)
    assert len(trained) == 8
    torch.testing.assert_close(second.by_epoch()[:1], first.by_epoch(), rtol=1e-4, atol=0)
    assert second.seconds.isnan().all(dim=1).tolist() == [True, False]
    assert sorted(("Kept" in name, "autocast" in name) for name in second.hardware) == [
        (False, False),
        (True, True),
    ]


def test_run_is_kept_only_on_request_and_also_afterwards(tmp_path, curve, trained):
    curve("first")
    assert not (tmp_path / "kept").exists()
    curve("first", write=True)
    curve("second")
    assert len(trained) == 4


@pytest.mark.parametrize(
    "change", [{"read": False}, {"timed": True}, {"data": 1}, {"method": replace(ADAM, lr=0.02)}]
)
def test_kept_run_is_not_used_where_it_does_not_fit(curve, trained, change):
    curve("first", write=True)
    curve("second", **change)
    assert len(trained) == 8


def test_diverged_run_is_kept(curve, trained):
    method = replace(ADAM, optimizer=fused_optim.SGD, lr=1e30)
    curve("first", method, write=True)
    assert curve("second", method).by_epoch().tolist() == [[math.inf] * 4]
    assert len(trained) == 1


def test_cut_file_is_named(tmp_path, curve):
    curve("first", write=True)
    [path] = (tmp_path / "kept").iterdir()
    path.write_text(path.read_text()[:100])
    with pytest.raises(DataError, match=f"{path.name} is damaged.*restore it from git"):
        curve("second")


def test_coarse_parts_weigh_each_minibatch_alike():
    assert coarsen(torch.tensor([[3.0, 6.0, 12.0]]), 2).tolist() == [[4.0, 10.0]]


def test_no_change_has_lost_a_run_in_the_repository():
    paths = list(KEPT.glob("*/*.json"))
    assert paths
    for path in paths:
        run, experiment = json.loads(path.read_text()), EXPERIMENTS[path.parent.name]
        [method] = [m for m in [*experiment.methods, *experiment.variants] if m.name == run["name"]]
        settings = run["examples"], replace(method, lr=run["lr"]), run["seed"], run["epochs"]
        assert keeping.file_name(*settings) == path.name
