"""Section 6.3, Figure 3."""

from functools import partial

from matplotlib.figure import Figure

from reproduce import figures
from reproduce.claims import Claim, ahead, lowest, under
from reproduce.curves import Curves
from reproduce.datasets import cifar10
from reproduce.description import Experiment, Grid, Scale
from reproduce.experiments.optimizers import methods
from reproduce.models import convnet

DROPOUT, DECAY = " + dropout", " + decay"


def draw(figure: Figure, curves: Curves) -> None:
    decayed = {name: curve for name, curve in curves.items() if name.endswith(DECAY)}
    constant = {name: curve for name, curve in curves.items() if name not in decayed}
    panels = 3 if decayed else 2
    figure.set_figwidth(5.5 * panels)
    start, whole, *beside = figure.subplots(1, panels)
    figures.costs(start, constant, points=30, epochs=3)
    figures.costs(whole, constant, points=20)
    for axes in beside:
        figures.costs(axes, decayed)
        axes.sharey(whole)
        axes.set_title("Not in the paper: α / √epoch", size=10)
    start.set_ylim(top=2.5)
    whole.set_yscale("log")
    whole.set_ylim(top=3)
    whole.get_legend().remove()


def claims(variant: str, early: str, late: list[str]) -> list[Claim]:
    adam, nesterov, adagrad = (name + variant for name in ("Adam", "Nesterov", "Adagrad"))
    return [
        Claim(f"{adam} is below Nesterov and Adagrad", early, 3, lowest(adam, nesterov, adagrad)),
        Claim(
            f"{adagrad} stalls at over ten times Adam's and Nesterov's cost",
            ", ".join(late),
            45,
            ahead([adam, nesterov], [adagrad], by=10),
        ),
        Claim(f"{adam} ends below Nesterov", ", ".join(late[:2]), 45, lowest(adam, nesterov)),
    ]


each_optimizer = partial(methods, decay=False, Adam=1e-4, Nesterov=0.01, Adagrad=3e-3)

EXPERIMENT = Experiment(
    "convnet",
    "Figure 3: the ConvNet on CIFAR-10",
    cifar10.load,
    [
        *each_optimizer(convnet),
        *each_optimizer(partial(convnet, input_dropout=0.2, hidden_dropout=0.5), DROPOUT),
    ],
    variants=methods(convnet, DECAY, decay=True, Adam=3e-4, Nesterov=0.03, Adagrad=0.01),
    autocast=True,
    prepare=partial(cifar10.whiten, floor=0.1),
    quick=Scale(epochs=1, examples=12_800),
    paper=Scale(epochs=45),
    grid=Grid(points=3, per_decade=2),
    draw=draw,
    claims=[
        *claims("", early="0.63, 0.76, 1.22", late=["4e-4", "5e-4", "0.6"]),
        Claim("Adam ends below 1e-3", "4e-4", 45, under("Adam", 1e-3)),
        *claims(DROPOUT, early="0.70, 0.92, 1.50", late=["0.023", "0.034", "0.8"]),
    ],
)
