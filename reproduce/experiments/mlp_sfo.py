"""Section 6.2, Figure 2b."""

from functools import partial

from matplotlib.figure import Figure

import fused_optim
from reproduce import figures
from reproduce.claims import Claim, Finding, lowest
from reproduce.curves import Curves
from reproduce.datasets import mnist
from reproduce.description import Experiment, Grid, Method, Scale
from reproduce.models import mlp
from reproduce.sfo import SFO


def lower_in_the_same_time(curves: Curves, epoch: int) -> Finding:
    """SFO is credited with the whole of the epoch during which Adam finishes."""
    adam, sfo = (curves[name].seconds.mean(dim=0)[:epoch].cumsum(0) for name in ("Adam", "SFO"))
    reached = min(int((sfo < adam[-1]).sum()) + 1, epoch)
    costs = curves["Adam"].at(epoch), curves["SFO"].at(reached)
    return Finding(costs[0] < costs[1], f"{costs[0]:.3g}, {costs[1]:.3g}")


def five_to_ten_times_slower(curves: Curves, epoch: int) -> Finding:
    adam, sfo = (curves[name].seconds[:, :epoch].nanmean().item() for name in ("Adam", "SFO"))
    return Finding(5 <= sfo / adam <= 10, f"{sfo / adam:.1f} times")


def draw(figure: Figure, curves: Curves) -> None:
    curves = {name: curves[name] for name in ("Adam", "SFO")}  # The variant may have no times.
    figure.set_figwidth(10)
    by_epoch, by_time = figure.subplots(1, 2, sharey=True)
    figures.costs(by_epoch, curves)
    for name, curve in curves.items():
        seconds = curve.seconds.mean(dim=0).cumsum(0)
        figures.band(by_time, seconds, curve.by_epoch(), color=figures.COLOURS[name])
    by_time.set(xlabel="Seconds", yscale="log")
    by_time.grid(alpha=0.3)


model = partial(mlp, l2=1e-9)

EXPERIMENT = Experiment(
    "mlp-sfo",
    "Figure 2b: the MLP on MNIST, without dropout",
    mnist.load,
    [
        Method("Adam", model, fused_optim.Adam, lr=1e-4, whole_cost=True),
        Method("SFO", model, partial(SFO, parts=100), lr=None, whole_cost=True, tuned=False),
    ],
    variants=[Method("Adam + decay", model, fused_optim.Adam, 1e-3, decay=True, whole_cost=True)],
    timed=True,
    quick=Scale(epochs=5),
    paper=Scale(epochs=25),
    grid=Grid(points=3, per_decade=2),
    draw=draw,
    claims=[
        Claim(
            "Adam ends below SFO",
            "6e-6, 4e-5",
            25,
            lowest("Adam", "SFO"),
            cause="Adam needs a decayed step to come near the paper, and our SFO ends far lower",
        ),
        Claim("Adam is below SFO after the same time", "ahead", 25, lower_in_the_same_time),
        Claim("An SFO epoch takes 5 to 10 times as long", "5 to 10", 25, five_to_ten_times_slower),
    ],
)
