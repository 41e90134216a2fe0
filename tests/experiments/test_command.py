"""`python -m reproduce`, on tiny files."""

import csv
import json
import shutil
from dataclasses import replace

import pytest
import torch
from matplotlib.figure import Figure

from reproduce import hardware, search
from reproduce.__main__ import main
from reproduce.claims import Claim, under
from reproduce.description import Grid, Scale
from reproduce.experiments import EXPERIMENTS, SECTION_6
from tests.experiments.files import write_cifar10, write_imdb, write_mnist
from tests.harness import cases


@pytest.fixture
def command(tmp_path):
    """Runs an experiment, and returns the rows of its CSV file."""
    for write in (write_mnist, write_cifar10, write_imdb):
        write(tmp_path / "data")

    def run(name, *options):
        main([name, "--data", str(tmp_path / "data"), "--out", str(tmp_path), *options])
        with (tmp_path / f"{name}.csv").open() as file:
            return list(csv.DictReader(file))

    return run


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Figure 1, left, as an experiment of 2 epochs, with a repository of its own."""
    experiment = replace(
        EXPERIMENTS["logreg-mnist"],
        name="tiny",
        quick=Scale(epochs=1),
        paper=Scale(epochs=2, seeds=2),
        grid=Grid(points=3, per_decade=1),
        autocast=True,
        claims=[
            Claim("Easy", "", 2, under("Adam", 100), cause="Never shown"),
            Claim("Hard", "", 2, under("Adam", 0), cause="No cost is negative"),
        ],
    )
    monkeypatch.setitem(EXPERIMENTS, "tiny", experiment)
    monkeypatch.setattr("reproduce.__main__.KEPT", tmp_path / "kept")
    monkeypatch.setattr(search, "STORED", tmp_path / "searches")
    search.STORED.mkdir()


@pytest.fixture
def figures(monkeypatch):
    """The figures, which are not rendered."""
    saved = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: saved.append(figure))
    return saved


def verdicts(report):
    rows = [line.split("|") for line in report.splitlines()]
    return [(row[5].strip(), row[6].strip()) for row in rows if len(row) == 8][2:]


def losses(rows):
    return torch.tensor([float(row["loss"]) for row in rows])


@cases("name", [experiment.name for experiment in SECTION_6])
def test_experiment_writes_curves_a_figure_and_verdicts(tmp_path, command, device, name):
    experiment = EXPERIMENTS[name]
    epochs = 20 if name == "logreg-imdb" else 2  # dropout may hide all of its few words at first
    rows = command(name, "--epochs", str(epochs), "--device", str(device))
    assert [row["run"] for row in rows[::epochs]] == [method.name for method in experiment.methods]
    first_run = losses(rows)[:epochs]
    assert first_run[-1] < first_run[0]
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    report = (tmp_path / f"{name}.md").read_text()
    assert f"Shortened from {experiment.paper.epochs} epochs: {epochs} epochs" in report
    assert verdicts(report) == [("not run", "")] * len(experiment.claims)
    assert not list(tmp_path.glob("*-search.json"))


@pytest.mark.usefixtures("tiny", "figures")
def test_paper_scale_tunes_at_its_own_length_and_explains_a_failure(command, capsys):
    command("tiny", "--search")
    command("tiny", "--epochs", "2")
    short = "Not settled: the step sizes were tuned for 1 epoch on 300 examples"
    assert verdicts(capsys.readouterr().out)[-1] == ("fails", short)

    rows = command("tiny", "--scale", "paper")
    assert len(rows) == 4 * 2 * 2
    assert (rows[-1]["run"], rows[-1]["lr"]) == ("Adagrad + default step", "0.01")
    printed = capsys.readouterr().out
    assert verdicts(printed) == [("holds", ""), ("fails", "No cost is negative")]
    assert '"fails" means that the paper\'s claim did not reproduce' in printed
    assert "search with runs of 2 epochs" in printed
    assert "Shortened" not in printed


@pytest.mark.usefixtures("tiny")
def test_kept_work_is_not_done_again_elsewhere(tmp_path, command, trained, figures):
    def elsewhere(*options):
        shutil.rmtree(tmp_path / "runs")
        (tmp_path / "tiny-search.json").unlink(missing_ok=True)
        trained.clear()
        return losses(command("tiny", "--scale", "paper", *options))

    first = losses(command("tiny", "--scale", "paper", "--keep"))
    torch.testing.assert_close(elsewhere(), first, rtol=1e-4, atol=0)
    assert not trained
    assert figures[-1].get_supxlabel().startswith("Kept runs from ")
    elsewhere("--retrain")
    assert len(trained) == 4 * 2 * 2  # the figure's runs, and no trial


@cases("units", [False, True])
@pytest.mark.usefixtures("tiny")
def test_autocast_needs_units_and_is_named(command, monkeypatch, capsys, figures, units):
    monkeypatch.setattr(hardware, "has_bfloat16_units", lambda _: units)
    assert torch.equal(losses(command("tiny")), losses(command("tiny", "--autocast"))) != units
    assert ["autocast" in figure.get_supxlabel() for figure in figures] == [False, units]
    assert ("has no bfloat16 units" in capsys.readouterr().err) != units


@pytest.mark.usefixtures("figures")
def test_a_pipe_gets_progress_and_the_names_of_the_files(tmp_path, command, capsys):
    command("logreg-mnist", "--epochs", "2")
    printed = capsys.readouterr()
    assert printed.out == (tmp_path / "logreg-mnist.md").read_text(encoding="utf-8") + "\n"
    assert "Adam, lr 0.0032, seed 0: epoch 2 of 2, cost " in printed.err
    assert printed.err.endswith(f"Wrote {tmp_path / 'logreg-mnist'}.md, .csv and .png\n")


@cases("content", ["", '{"settings": "5996', "{}", "[]"])
def test_damaged_search_file_is_named(tmp_path, command, content):
    (tmp_path / "mlp-search.json").write_text(content)
    with pytest.raises(SystemExit, match=r"mlp-search\.json is damaged.*Delete it"):
        command("mlp")


def test_search_is_recorded_and_later_runs_use_it(tmp_path, command, capsys):
    searched = command("logreg-mnist", "--search", "--epochs", "2")
    costs = json.loads((tmp_path / "logreg-mnist-search.json").read_text())["costs"]
    best = {name: float(min(tried, key=tried.get)) for name, tried in costs.items()}
    later = command("logreg-mnist", "--epochs", "3", "--seeds", "2")
    for rows in (searched, later):
        assert {row["run"]: float(row["lr"]) for row in rows} == best
    assert capsys.readouterr().out.count("search with runs of 2 epochs on 300 examples") == 2


def test_all_runs_the_paper_and_the_small_problems(tmp_path, monkeypatch):
    ran = []
    monkeypatch.setattr("reproduce.__main__.run", lambda experiment, _: ran.append(experiment))
    main(["all", "--out", str(tmp_path)])
    assert ran == SECTION_6
    assert {path.name for path in tmp_path.iterdir()} == {"toy.csv", "toy.md", "toy.png"}
    assert "fails" not in (tmp_path / "toy.md").read_text()


def test_our_loss_follows_torchs(command, device):
    ours, torchs = losses(command("mlp-vs-torch", "--epochs", "3", "--device", str(device))).chunk(
        2
    )
    torch.testing.assert_close(ours, torchs, rtol=1e-3, atol=0)
    assert ours[2] < ours[0] / 2


def test_language_model_learns_in_every_format(command):
    assert (losses(command("lm-formats", "--seeds", "2")).view(6, 2, 3).diff() < 0).all()


def test_missing_data_stops_the_run(tmp_path):
    with pytest.raises(SystemExit, match=r"train-images-idx3-ubyte\.gz is not in"):
        main(["mlp", "--data", str(tmp_path), "--out", str(tmp_path)])


@cases("option", ["--epochs=0", "--seeds=x", "--scale=huge", "--device=cuda:99", "--device=gpu"])
def test_bad_option_is_named(capsys, option):
    with pytest.raises(SystemExit):
        main(["mlp", option])
    assert f"argument {option.partition('=')[0]}: " in capsys.readouterr().err
