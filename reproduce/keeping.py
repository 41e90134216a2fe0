"""Finished runs in the repository, so that the work of several machines adds up."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from reproduce.curves import coarsen
from reproduce.damage import reading
from reproduce.description import Method
from reproduce.settings import digest, layers

KEPT = Path(__file__).with_name("kept")
POINTS = 450  # of a curve: ten an epoch for Figure 3, which shows its first three epochs alone


def file_name(examples: str, method: Method, seed: int, epochs: int) -> str:
    """Hardware, autocast and versions are left out. The file states them instead."""
    return f"{digest([examples, method, layers(method.model), seed, epochs])}.json"


@dataclass(frozen=True)
class Kept:
    """A file for each run, so that git merges them. It has no times, which would not compare."""

    folder: Path
    read: bool = True
    write: bool = False

    def load(self, examples: str, method: Method, seed: int, epochs: int) -> dict[str, Any]:
        path = self.folder / file_name(examples, method, seed, epochs)
        if not (self.read and path.exists()):
            return {}
        with reading(path, "restore it from git or let it be trained again"):
            run = json.loads(path.read_text(encoding="utf-8"))
            costs = torch.tensor([list(map(float, epoch.split())) for epoch in run["costs"]])
            hardware = [f"Kept runs from {name}" for name in run["hardware"]]
        return {"costs": costs, "seconds": [math.nan] * len(costs), "hardware": hardware}

    def save(
        self, examples: str, method: Method, seed: int, epochs: int, state: dict[str, Any]
    ) -> None:
        if not self.write or self.load(examples, method, seed, epochs):
            return
        costs = coarsen(state["costs"][:epochs].double(), math.ceil(POINTS / epochs))
        run = {
            "name": method.name,
            "lr": method.lr,
            "seed": seed,
            "epochs": epochs,
            "examples": examples,
            "hardware": state["hardware"],
            # As text, because JSON has no numbers for a run that diverged.
            "costs": [" ".join(f"{cost:.5g}" for cost in epoch) for epoch in costs.tolist()],
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / file_name(examples, method, seed, epochs)
        path.write_text(json.dumps(run, indent=0) + "\n", encoding="utf-8")
