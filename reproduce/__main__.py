"""Runs an experiment, and writes its curves, its figure and a verdict on each claim."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import torch

from reproduce import hardware, search, toy
from reproduce.damage import DataError
from reproduce.description import Experiment, Method
from reproduce.experiments import EXPERIMENTS, SECTION_6
from reproduce.keeping import KEPT, Kept
from reproduce.report import Report
from reproduce.runs import Runs, say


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
    add("--autocast", action="store_true", help="bfloat16 passes, if the device has units for it")
    add("--keep", action="store_true", help="add finished runs at the paper's length to reproduce/")
    add("--retrain", action="store_true", help="do not use the runs kept in reproduce/")
    return parser.parse_args(arguments)


def can_autocast(experiment: Experiment, device: torch.device) -> bool:
    if not experiment.autocast:
        say(f"--autocast is ignored: {experiment.name} always runs in float32.")
    elif not hardware.has_bfloat16_units(device):
        say(f"--autocast is ignored: this {device.type} has no bfloat16 units.")
    else:
        return True
    return False


def step_sizes(
    experiment: Experiment,
    methods: list[Method],
    runs: Runs,
    epochs: int,
    options: argparse.Namespace,
) -> search.Search:
    """The paper's length takes no shorter search, since that favours large steps."""
    earlier = [] if options.search else list(search.recorded(experiment, options.out))
    if earlier and not runs.kept:  # Only the paper's length has kept runs.
        return earlier[0]
    found = search.search(experiment, methods, runs, epochs, earlier)
    if found not in earlier:
        say(f"Wrote {found.save(options.out, experiment)}")
    if runs.kept and options.keep:
        say(f"Wrote {found.save(search.STORED, experiment)}")
    return found


def run(experiment: Experiment, options: argparse.Namespace) -> str:
    given = {name: value for name in ("epochs", "seeds") if (value := getattr(options, name))}
    scale = replace(getattr(experiment, options.scale), **given)
    full_length = options.scale == "paper" and not experiment.shortened(scale)
    kept = Kept(KEPT / experiment.name, not options.retrain, options.keep) if full_length else None
    variants = experiment.variants if full_length else []
    if options.keep and not kept:
        say("--keep is ignored: only runs at the paper's scale and length are kept.")
    autocast = options.autocast and can_autocast(experiment, options.device)

    say(f"{experiment.name}: reading the data in {options.data}")
    inputs, labels = experiment.data(options.data)
    examples = inputs[: scale.examples], labels[: scale.examples]
    runs = Runs(options.out / "runs", examples, experiment.prepare, options.device, autocast, kept)

    methods, found = [*experiment.methods, *variants], None
    if experiment.grid:
        found = step_sizes(experiment, methods, runs, scale.epochs, options)
        methods = [found.best(method) for method in methods]

    count = len(experiment.methods)
    curves = runs.curves(methods[:count], scale.epochs, scale.seeds, experiment.timed)
    curves += runs.curves(methods[count:], scale.epochs, scale.seeds)
    names = [method.name for method in methods]
    report = Report(experiment, scale, found, dict(zip(names, curves, strict=True)))
    report.write(options.out)
    if kept and kept.write:
        say(f"Kept the finished runs in {kept.folder}")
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
            say(f"Wrote {options.out / name}.md, .csv and .png")
    except (DataError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes.")


if __name__ == "__main__":
    main()
