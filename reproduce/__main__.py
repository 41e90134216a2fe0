"""Runs an experiment, and writes its curves, its figure and a verdict on each claim."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import torch

from reproduce import search, toy
from reproduce.damage import DataError
from reproduce.description import Experiment
from reproduce.experiments import EXPERIMENTS, SECTION_6
from reproduce.report import Report
from reproduce.runs import Runs


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def usable_device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError) as error:  # a build of torch without CUDA asserts
        raise argparse.ArgumentTypeError(f"{text} cannot be used: {error}") from None


def parse(arguments: list[str] | None) -> argparse.Namespace:
    titles = {name: experiment.title for name, experiment in EXPERIMENTS.items()}
    titles |= {"toy": toy.TITLE, "all": "The paper's figures, and toy"}
    parser = argparse.ArgumentParser(
        "python -m reproduce",
        description=__doc__,
        epilog="experiments:\n" + "\n".join(f"  {name:14}{text}" for name, text in titles.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("experiment", choices=titles, metavar="EXPERIMENT")
    add("--scale", choices=["quick", "paper"], default="quick", help="default: quick")
    add("--data", type=Path, default="data", metavar="DIR", help="the data sets (default: data)")
    add("--out", type=Path, default="results", metavar="DIR", help="default: results")
    add("--device", type=usable_device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--epochs", type=positive, metavar="N", help="in place of the scale's")
    add("--seeds", type=positive, metavar="N", help="in place of the scale's")
    add("--search", action="store_true", help="search for the step sizes again, at this length")
    return parser.parse_args(arguments)


def run(experiment: Experiment, options: argparse.Namespace) -> str:
    given = {name: value for name in ("epochs", "seeds") if (value := getattr(options, name))}
    scale = replace(getattr(experiment, options.scale), **given)
    inputs, labels = experiment.data(options.data)
    examples = inputs[: scale.examples], labels[: scale.examples]
    runs = Runs(options.out / "runs", examples, experiment.prepare, options.device)

    methods, found = experiment.methods, None
    if experiment.grid:
        found = None if options.search else search.recorded(experiment, options.out)
        if found is None:
            found = search.search(experiment, experiment.grid, runs, scale.epochs)
            found.save(options.out / search.file_name(experiment))
        methods = [found.best(method) for method in methods]

    curves = runs.curves(methods, scale.epochs, scale.seeds)
    names = [method.name for method in methods]
    report = Report(experiment, scale, found, dict(zip(names, curves, strict=True)))
    report.write(options.out)
    return report.text()


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    names = [options.experiment]
    if options.experiment == "all":
        names = ["toy", *(experiment.name for experiment in SECTION_6)]
    if options.device.type == "cuda":
        torch.cuda.set_device(options.device)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        for name in names:
            text = toy.write(options.out) if name == "toy" else run(EXPERIMENTS[name], options)
            print(text, flush=True)
    except (DataError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes.")


if __name__ == "__main__":
    main()
