"""Builds fused_optim offline, then tests, sanitizes and times it on a GPU.

    python scripts/check_gpu.py OUT [STAGE ...]

OUT gets a log for each stage, the benchmark's tables, and summary.md with the card and versions.
The build goes to build/gpu/ and leaves the Python environment as it is. Torch, nvcc, CMake, Ninja,
pybind11, setuptools, pytest, pytest-benchmark, pytest-xdist, Hypothesis, matplotlib, tabulate and
tqdm must be installed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "build" / "gpu"
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
COMPILED_CASES = "AdamW-mlp,AdamW-gpt2"
SMALL_CASES = "(logreg or actor-critic) and not (peers or epoch)"
REHEARSAL = "Rehearsal on the stand-in: nothing ran on a GPU, and no time here means anything"

Command = list[str]


def on_gpu(rehearsal: bool) -> Command:
    """A Python that sees a GPU."""
    return [str(ROOT / "scripts" / "stand_in_gpu") if rehearsal else sys.executable]


def build(out: Path, rehearsal: bool) -> Iterator[Command]:
    shutil.rmtree(SITE, ignore_errors=True)
    offline = ["--no-build-isolation", "--no-deps", "--no-index"]
    yield [sys.executable, "-m", "pip", "install", *offline, "--target", str(SITE), str(ROOT)]
    yield [*on_gpu(rehearsal), "-m", "fused_optim"]


def test(out: Path, rehearsal: bool) -> Iterator[Command]:
    yield [sys.executable, *PYTEST, "tests/building/test_cuda_machine_code.py"]
    chosen = ["--only=cuda", "--ignore=tests/optimizers/test_soak.py", "--ignore=tests/frameworks"]
    chosen += [] if rehearsal else ["--every-case"]
    workers = ["-n", str(min(os.cpu_count() or 1, 8)), "--dist=worksteal", "--benchmark-disable"]
    yield [*on_gpu(rehearsal), *PYTEST, "--tb=short", *chosen, *workers]


def sanitize(out: Path, rehearsal: bool) -> Iterator[Command]:
    sweep = [*on_gpu(rehearsal), "-m", "tests.sweep", "cuda", "amsgrad", "adamw", "nadam", "lamb"]
    if rehearsal:  # compute-sanitizer needs a real driver
        yield sweep
        return
    for tool in ("memcheck", "racecheck"):
        options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=fused"]
        yield ["compute-sanitizer", *options, *sweep]


def benchmark(out: Path, rehearsal: bool) -> Iterator[Command]:
    options = ["--device=cuda", "--seconds=0.3", f"--compiled={COMPILED_CASES}"]
    files = [f"--report={out / 'benchmark.md'}", f"--benchmark-json={out / 'benchmark.json'}"]
    in_time = "(AdamW or not (stacks or corners)) and not test_import"
    chosen = SMALL_CASES if rehearsal else in_time
    yield [*on_gpu(rehearsal), *PYTEST, "benchmarks", *options, *files, "-k", chosen]


STAGES = {stage.__name__: stage for stage in (build, test, sanitize, benchmark)}


def environment() -> dict[str, str]:
    return os.environ | {
        "FUSED_OPTIM_CUDA": "ON",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
        "PYTHON": sys.executable,  # for scripts/stand_in_gpu
        "PYTHONUNBUFFERED": "1",
    }


def run(command: Command, log: Path) -> bool:
    with log.open("a") as file:
        print("$", *command, file=file, flush=True)
        env = environment()
        if command[0] == "compute-sanitizer":  # it must see where each tensor ends
            env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        try:
            done = subprocess.run(command, cwd=ROOT, env=env, stdout=file, stderr=file)
        except FileNotFoundError as error:
            print(error, file=file)
            return False
    return done.returncode == 0


def versions(rehearsal: bool) -> str:
    program = (
        "import sys, torch; print('torch', torch.__version__, 'on Python', sys.version.split()[0]);"
        "sys.exit(not torch.cuda.is_available())"
    )
    command = [*on_gpu(rehearsal), "-c", program]
    found = subprocess.run(command, env=environment(), stdout=subprocess.PIPE, text=True)
    if found.returncode != 0:
        sys.exit("Torch sees no GPU." + ("" if rehearsal else " --rehearse uses the stand-in."))
    card = "nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv,noheader"
    lines = [
        REHEARSAL if rehearsal else subprocess.getoutput(card),
        found.stdout.strip(),
        "nvcc on PATH: " + subprocess.getoutput("nvcc --version").splitlines()[-1],
    ]
    return "".join(f"- {line}\n" for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "stages", nargs="*", metavar="stage", help=f"{', '.join(STAGES)}; default: all"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="use the stand-in in place of a GPU"
    )
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"no such stage: {', '.join(sorted(unknown))}")
    rehearsal, out = options.rehearse, options.out.resolve()

    summary, all_passed = versions(rehearsal), True
    out.mkdir(parents=True, exist_ok=True)
    for name in options.stages or STAGES:
        log, start = out / f"{name}.log", time.monotonic()
        log.unlink(missing_ok=True)
        results = [run(command, log) for command in STAGES[name](out, rehearsal)]
        all_passed &= all(results)
        verdict = "passed" if all(results) else "FAILED"
        summary += f"- {name}: {verdict} in {time.monotonic() - start:.0f} s\n"
        (out / "summary.md").write_text(summary)
        print(*log.read_text().splitlines()[-25:], sep="\n", flush=True)
        if name == "build" and not results[0]:
            break
    print(f"\n{summary}")
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
