"""Section 6.2, Figure 2a."""

from functools import partial

from matplotlib.figure import Figure

from reproduce import figures
from reproduce.claims import Claim, lowest
from reproduce.curves import Curves
from reproduce.datasets import mnist
from reproduce.description import Experiment, Grid, Scale
from reproduce.experiments.optimizers import methods
from reproduce.models import mlp


def draw(figure: Figure, curves: Curves) -> None:
    axes = figure.subplots()
    figures.costs(axes, curves)
    axes.set_yscale("log")


EXPERIMENT = Experiment(
    "mlp",
    "Figure 2a: the MLP on MNIST, with dropout",
    mnist.load,
    methods(
        partial(mlp, input_dropout=0.2, hidden_dropout=0.5),
        Adam=3e-4,
        Nesterov=0.03,
        Adadelta=1,
        RMSprop=3e-4,
        Adagrad=0.03,
    ),
    quick=Scale(epochs=10),
    paper=Scale(epochs=200, seeds=3),
    grid=Grid(points=3, per_decade=2),
    autocast=True,
    draw=draw,
    claims=[
        Claim(
            "Adam ends below Nesterov, Adadelta, RMSprop and Adagrad",
            "0.007, 0.011, 0.013, 0.015, 0.019",
            200,
            lowest("Adam", "Nesterov", "Adadelta", "RMSprop", "Adagrad"),
        )
    ],
)
