import math

import torch
from matplotlib.figure import Figure

from reproduce.curves import Curve
from reproduce.experiments import EXPERIMENTS, convnet, vae
from reproduce.toy.problems import PROBLEMS, Answer
from tests.harness import cases

inf = math.inf


def flat(cost, epochs, lr=None, seconds=1.0):
    costs = torch.full((1, epochs, 1), cost, dtype=torch.float64)
    return Curve(lr, costs, torch.full((1, epochs), seconds), frozenset())


def verdicts(name, curves, whole_data=True):
    return [claim.judge(curves, whole_data)[1] for claim in EXPERIMENTS[name].claims]


def verdicts_on(name, costs, epochs=200, **options):
    methods = EXPERIMENTS[name].methods
    curves = {m.name: flat(cost, epochs) for m, cost in zip(methods, costs, strict=True)}
    return verdicts(name, curves, **options)


FIGURE_3 = [4e-4, 5e-4, 0.6, 0.023, 0.034, 0.8]


@cases(
    ("name", "costs"),
    [
        ("logreg-mnist", [0.255, 0.265, 0.46]),
        ("logreg-imdb", [0.243, 0.247, 0.26, 0.35]),
        ("mlp", [0.007, 0.011, 0.013, 0.015, 0.019]),
        ("convnet", FIGURE_3),
    ],
)
def test_the_papers_own_costs_pass_and_a_diverged_adam_does_not(name, costs):
    assert set(verdicts_on(name, costs)) == {"holds"}
    assert verdicts_on(name, [inf, *costs[1:]])[0] == "fails"
    assert set(verdicts_on(name, [inf] * len(costs))) == {"fails"}


def test_a_small_lead_is_level_and_not_ahead():
    assert verdicts_on("logreg-mnist", [0.27, 0.27, 0.28]) == ["holds", "fails"]
    assert verdicts_on("logreg-mnist", [0.27, 0.30, 0.46]) == ["fails", "holds"]


def test_claims_that_a_short_run_cannot_decide_are_not_run():
    assert verdicts_on("convnet", FIGURE_3, epochs=5)[:4] == ["holds", *["not run"] * 3]
    assert set(verdicts_on("convnet", FIGURE_3, whole_data=False)) == {"not run"}


def test_figure_3_has_the_decayed_steps_beside_the_constant_ones():
    figure, experiment = Figure(), convnet.EXPERIMENT
    curves = {method.name: flat(0.1, 45) for method in experiment.methods}
    convnet.draw(figure, curves | {method.name: flat(1e-5, 45) for method in experiment.variants})
    _, constant, decayed = figure.axes
    assert [line.get_label() for line in constant.lines] == list(curves)
    assert len(decayed.lines) == 3
    assert (decayed.get_yscale(), decayed.get_ylim()) == ("log", constant.get_ylim())
    assert decayed.get_ylim()[0] < 1e-5


def test_sfo_is_judged_by_time_too():
    adam, sfo = flat(1e-3, 25), flat(1.0, 25, seconds=7.0)
    sfo.costs[:, 4:] = 1e-4
    assert verdicts("mlp-sfo", {"Adam": adam, "SFO": sfo}) == ["fails", "holds", "holds"]
    sfo.seconds.fill_(3.0)
    assert verdicts("mlp-sfo", {"Adam": adam, "SFO": sfo}) == ["fails"] * 3


@cases(("uncorrected", "expected"), [(120, ["holds"] * 3), (100, ["fails", "fails", "holds"])])
def test_vae_compares_each_curves_best(uncorrected, expected):
    def cost(method):
        best = 106 if method.optimizer.keywords["bias_correction"] else uncorrected
        return inf if method.lr == 0.1 else best + abs(math.log10(method.lr) + 3)

    curves = {method.name: flat(cost(method), 10, method.lr) for method in vae.EXPERIMENT.methods}
    assert verdicts("vae", curves) == [*expected, *["not run"] * 3]


@cases("problem", PROBLEMS)
def test_small_problem_has_its_exact_answers(problem):
    answers = problem().answers
    assert [float(answer.rounded) for answer in answers] == [float(a.known) for a in answers]


def test_an_answer_holds_to_its_last_digit():
    cases = [("0.477", 0.4774), ("0.477", 0.4776), ("4.7e-14", 4.8e-14), ("33", 33), ("33", 34)]
    assert [Answer("", *case).holds for case in cases] == [True, False, False, True, False]
