"""An experiment's results as files: the curves, the figure, and the verdicts."""

import csv
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tabulate import tabulate

from reproduce.claims import Claim
from reproduce.curves import Curves
from reproduce.description import Experiment, Scale
from reproduce.search import Search

FAILS = (
    '"fails" means that the paper\'s claim did not reproduce, not that the program went wrong. '
    '"not run" means that the runs were too short to judge it.'
)


@dataclass(frozen=True)
class Report:
    experiment: Experiment
    scale: Scale
    search: Search | None
    curves: Curves

    def write(self, out: Path) -> None:
        self._write_csv(out / f"{self.experiment.name}.csv")
        (out / f"{self.experiment.name}.md").write_text(self.text(), encoding="utf-8")
        figure = Figure(figsize=(6.4, 4.4), layout="constrained")
        self.experiment.draw(figure, self.curves)
        figure.suptitle(f"{self.experiment.title}\n{self._length()}", size=11)
        figure.supxlabel(self._hardware("\n"), size=8)
        figure.savefig(out / f"{self.experiment.name}.png", dpi=100)

    def text(self) -> str:
        method = f"{self._length()}. {self._hardware('; ')}."
        if self.search:
            method += f" Step sizes from a search with runs of {_search_length(self.search)}."
        parts = [f"# {self.experiment.title}", method, self._costs(), self._verdicts()]
        return "\n\n".join(filter(None, parts)) + "\n"

    def _hardware(self, separator: str) -> str:
        names = {name for curve in self.curves.values() for name in curve.hardware}
        return separator.join(sorted(names))

    def _length(self) -> str:
        scale, paper = self.scale, self.experiment.paper
        text = f"{_count(scale.epochs, 'epoch')}, {_count(scale.seeds, 'seed')}"
        if scale.examples:
            text += f", the first {scale.examples:,} examples"
        if self.experiment.shortened(scale):
            text = f"Shortened from {paper.epochs} epochs: {text}"
        return text

    def _costs(self) -> str:
        rows = []
        for name, curve in self.curves.items():
            last = curve.by_epoch()[:, -1]
            cost = "diverged" if curve.diverged else f"{last.mean():.4g}"
            if len(last) > 1 and not curve.diverged:
                cost += f" ({last.min():.4g} to {last.max():.4g})"
            seconds = curve.seconds.nanmedian()
            rows.append([name, curve.step_size, cost, "" if seconds.isnan() else f"{seconds:.3g}"])
        return table(rows, ["Run", "Step size", "Cost in the last epoch", "Seconds an epoch"])

    def _verdicts(self) -> str:
        rows = []
        for claim in self.experiment.claims:
            evidence, verdict = claim.judge(self.curves, whole_data=self.scale.examples is None)
            cause = self._cause(claim) if verdict == "fails" else ""
            rows.append([claim.statement, str(claim.epoch), claim.paper, evidence, verdict, cause])
        headers = ["Claim", "Epoch", "Paper", "Ours", "Verdict", "Cause"]
        return f"{table(rows, headers)}\n\n{FAILS}" if rows else ""

    def _cause(self, claim: Claim) -> str:
        if self.search and self.search.epochs < claim.epoch:
            return f"Not settled: the step sizes were tuned for {_search_length(self.search)}"
        return claim.cause

    def _write_csv(self, path: Path) -> None:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["run", "seed", "epoch", "loss", "seconds", "lr"])
            for name, curve in self.curves.items():
                for seed, run in enumerate(torch.stack([curve.by_epoch(), curve.seconds], dim=2)):
                    for epoch, (cost, seconds) in enumerate(run.tolist(), 1):
                        writer.writerow(
                            [name, seed, epoch, f"{cost:.6g}", f"{seconds:.4g}", curve.lr]
                        )


def table(rows: list[list[str]], headers: list[str]) -> str:
    return tabulate(rows, headers, "github", disable_numparse=True)


def _search_length(search: Search) -> str:
    return f"{_count(search.epochs, 'epoch')} on {search.examples:,} examples"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
