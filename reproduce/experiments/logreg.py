"""Section 6.1, Figure 1."""

from functools import partial

from matplotlib.figure import Figure

from reproduce import figures
from reproduce.claims import Claim, ahead, level
from reproduce.curves import Curves
from reproduce.datasets import imdb, mnist
from reproduce.description import Experiment, Grid, Scale
from reproduce.experiments.optimizers import at_default_step, methods
from reproduce.models import BagOfWordsRegression, softmax_regression

WORDS = 10_000


def draw(figure: Figure, curves: Curves, low: float, high: float) -> None:
    axes = figure.subplots()
    figures.costs(axes, curves)
    figures.zoom_in(axes, curves, low, high)


MNIST_METHODS = methods(
    partial(softmax_regression, l2=1e-4), decay=True, Adam=3e-3, Nesterov=0.1, Adagrad=0.3
)

ON_MNIST = Experiment(
    "logreg-mnist",
    "Figure 1, left: logistic regression on MNIST",
    mnist.load,
    MNIST_METHODS,
    variants=[at_default_step(MNIST_METHODS[-1])],
    quick=Scale(epochs=45),
    paper=Scale(epochs=45, seeds=3),
    grid=Grid(points=5, per_decade=4),
    draw=partial(draw, low=0.25, high=0.45),
    claims=[
        Claim("Adam and Nesterov are level", "0.255, 0.265", 45, level("Adam", "Nesterov")),
        Claim(
            "Adam and Nesterov are ahead of Adagrad",
            "0.255, 0.265, 0.46",
            45,
            ahead(["Adam", "Nesterov"], ["Adagrad"]),
            cause="Adagrad is tuned here. At its default step size it falls behind",
        ),
    ],
)

ADAPTIVE = ["Adam", "Adagrad", "RMSprop"]
IMDB_METHODS = methods(
    partial(BagOfWordsRegression, vocabulary=WORDS, dropout=0.5),
    Adam=1e-3,
    Adagrad=0.1,
    RMSprop=1e-3,
    Nesterov=0.03,
)

ON_IMDB = Experiment(
    "logreg-imdb",
    "Figure 1, right: logistic regression on IMDB, with dropout",
    partial(imdb.bags_of_words, vocabulary=WORDS),
    IMDB_METHODS,
    variants=[at_default_step(IMDB_METHODS[-1])],
    quick=Scale(epochs=175),
    paper=Scale(epochs=175, seeds=3),
    grid=Grid(points=3, per_decade=2),
    draw=partial(draw, low=0.2, high=0.5),
    claims=[
        Claim("Adam, Adagrad and RMSprop are level", "0.243, 0.247, 0.26", 175, level(*ADAPTIVE)),
        Claim(
            "Those three are ahead of Nesterov",
            "0.243, 0.247, 0.26, 0.35",
            175,
            ahead(ADAPTIVE, ["Nesterov"]),
            cause="Nesterov is tuned here. At its default step size it falls behind",
        ),
    ],
)
