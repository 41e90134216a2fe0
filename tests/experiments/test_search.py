import math
from dataclasses import replace

import pytest

from reproduce import search
from reproduce.description import Grid, Method
from reproduce.experiments import EXPERIMENTS, SECTION_6
from tests.harness import cases

GRID = Grid(points=3, per_decade=1)


def explored(cost_at, *centres, name="Adam + {}"):
    methods = [Method(name.format(centre), list, list, centre) for centre in centres]
    found = search.explore(methods, GRID, lambda trials: [cost_at(t.lr) for t in trials])
    return [list(costs) for costs in found.values()]


def test_grid_widens_until_the_best_is_inside():
    assert explored(lambda lr: abs(math.log(lr)), 1, 0.01, 10) == [
        [0.1, 1, 10],
        [0.001, 0.01, 0.1, 1, 10],
        [0.1, 1, 10, 100],
    ]


def test_methods_that_are_compared_get_as_many_trials():
    assert explored(lambda lr: abs(math.log(lr / 1.1)), 1, 0.01, 10, name="{}") == [
        [0.1, 0.32, 1, 3.2, 10],
        [0.001, 0.01, 0.1, 1, 10],
        [0.1, 1, 3.2, 10, 100],
    ]


def test_grid_that_diverges_throughout_widens_downwards():
    [tried] = explored(lambda lr: abs(math.log(lr)) if lr < 5 else math.inf, 1000)
    assert tried == [0.1, 1, 10, 100, 1000, 10000]


def test_search_without_a_best_ends():
    [tried] = explored(lambda lr: lr, 1)
    assert len(tried) == GRID.points + search.MOST_WIDENINGS


@cases("name", [experiment.name for experiment in SECTION_6 if experiment.grid])
def test_stored_search_is_of_todays_experiment_and_has_its_best_inside(tmp_path, name):
    experiment = EXPERIMENTS[name]
    [stored] = search.recorded(experiment, tmp_path)
    for method in filter(lambda method: method.tuned, experiment.methods):
        tried = [float(lr) for lr in stored.costs[method.name]]
        assert min(tried) < stored.best(method).lr < max(tried)


def test_search_of_another_experiment_is_not_used(tmp_path):
    experiment = EXPERIMENTS["convnet"]
    changed = [replace(method, minibatch=64) for method in experiment.methods]
    assert not list(search.recorded(replace(experiment, methods=changed), tmp_path))


def test_diverged_trial_is_never_the_best():
    found = search.Search("", 1, 1, {"Adam": {"0.1": None, "0.01": 2.0, "0.001": 3.0}})
    assert found.best(Method("Adam", list, list, 1)).lr == pytest.approx(0.01)
