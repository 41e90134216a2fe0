"""Section 6.4, Figure 4."""

from functools import partial
from itertools import product

import torch
from matplotlib.figure import Figure

import fused_optim
from reproduce import figures
from reproduce.claims import Claim, Finding
from reproduce.curves import Curves
from reproduce.datasets import mnist
from reproduce.description import Experiment, Method, Scale
from reproduce.models import VariationalAutoencoder

Betas = tuple[float, float]

BETAS = list(product([0.0, 0.9], [0.99, 0.999, 0.9999]))
LOG_LRS = range(-5, 0)
SHOWN_EPOCHS = (10, 100)
CORRECTIONS = {True: "corrected", False: "uncorrected"}
TIE = 1.01


def name(betas: Betas, corrected: bool, log_lr: int) -> str:
    return f"betas {betas[0]:g} {betas[1]} {CORRECTIONS[corrected]} lr 1e{log_lr}"


def best(curves: Curves, epoch: int, betas: Betas, corrected: bool) -> float:
    return min(curves[name(betas, corrected, log_lr)].at(epoch) for log_lr in LOG_LRS)


def correction_helps_near_one(curves: Curves, epoch: int) -> Finding:
    pairs = [
        [best(curves, epoch, betas, corrected) for corrected in CORRECTIONS]
        for betas in BETAS
        if betas[1] == 0.9999
    ]
    evidence = "; ".join(f"{with_it:.1f}, {without:.1f}" for with_it, without in pairs)
    return Finding(all(TIE * with_it < without for with_it, without in pairs), evidence)


def correction_never_hurts(curves: Curves, epoch: int) -> Finding:
    ratios = [best(curves, epoch, b, True) / best(curves, epoch, b, False) for b in BETAS]
    evidence = f"{min(ratios):.3f} to {max(ratios):.3f} times"
    return Finding(all(ratio <= TIE for ratio in ratios), evidence)


def best_is_at_a_thousandth(curves: Curves, epoch: int) -> Finding:
    curve = min(curves.values(), key=lambda curve: curve.at(epoch))
    return Finding(curve.lr == 1e-3, f"{curve.at(epoch):.1f} at {curve.step_size}")


def draw(figure: Figure, curves: Curves) -> None:
    length = next(iter(curves.values())).epochs
    shown = sorted({min(epoch, length) for epoch in SHOWN_EPOCHS})
    figure.set_size_inches(7.5 * len(shown), 5.5)
    for side, epoch in zip(figure.subfigures(1, len(shown), squeeze=False)[0], shown, strict=True):
        panels = side.subplots(2, 3, sharex=True, sharey=True)
        lowest = min(curve.at(epoch) for curve in curves.values())
        top = 1.6 * lowest
        for axes, betas in zip(panels.flat, BETAS, strict=True):
            for corrected, colour in [(True, "tab:red"), (False, "tab:green")]:
                row = [curves[name(betas, corrected, log_lr)] for log_lr in LOG_LRS]
                costs = torch.stack([curve.by_epoch()[:, epoch - 1] for curve in row], dim=1)
                style = {"color": colour, "marker": ".", "label": CORRECTIONS[corrected]}
                figures.band(axes, torch.tensor(LOG_LRS), costs.clamp(max=top), **style)
            axes.set(title=f"β1 = {betas[0]:g}, β2 = {betas[1]}", xticks=LOG_LRS)
            axes.grid(alpha=0.3)
        panels[0, 2].legend(fontsize="x-small", loc="lower right")
        side.supxlabel("log10 α. Higher costs and diverged runs are drawn at the top.", size=10)
        side.supylabel(f"Training cost in epoch {epoch}", size=10)


EXPERIMENT = Experiment(
    "vae",
    "Figure 4: bias correction in a variational autoencoder",
    mnist.load,
    [
        Method(
            name(betas, corrected, log_lr),
            partial(VariationalAutoencoder, hidden=500, latents=50),
            partial(fused_optim.Adam, betas=betas, bias_correction=corrected),
            lr=float(f"1e{log_lr}"),
        )
        for betas, corrected, log_lr in product(BETAS, CORRECTIONS, LOG_LRS)
    ],
    quick=Scale(epochs=1),
    paper=Scale(epochs=100),
    autocast=True,
    draw=draw,
    claims=[
        Claim(statement, paper, epoch, rule)
        for epoch, paper_best in zip(SHOWN_EPOCHS, (106, 99), strict=True)
        for statement, paper, rule in [
            (
                "At β2 = 0.9999 the best cost is over 1% lower with correction, for both β1",
                "unstable without",
                correction_helps_near_one,
            ),
            (
                "Correction never raises the best cost by over 1%",
                "equal or better",
                correction_never_hurts,
            ),
            ("The best cost is at α = 1e-3", f"{paper_best} at 0.001", best_is_at_a_thousandth),
        ]
    ],
)
