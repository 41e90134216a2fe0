"""The results as Markdown tables."""

import statistics
from collections.abc import Iterator

from tabulate import tabulate

from benchmarks.contenders import COMPILED, DEFAULT, LIMIT, OURS, PLAIN
from benchmarks.race import Result
from fused_optim._diagnostics.environment import describe

SUITE = "Steps in float32"
UNITS = [("s", 1), ("ms", 1e-3), ("µs", 1e-6)]


def duration(seconds: float) -> str:
    unit, size = next(pair for pair in UNITS if seconds >= pair[1] or pair is UNITS[-1])
    value = seconds / size
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def row(result: Result) -> dict[str, str]:
    seconds, best = result.seconds, result.best_mode
    cells = {"Case": " ".join(result.case), "Ours": duration(seconds[OURS])}
    if PLAIN in seconds:
        cells["Share of plain speed"] = f"{seconds[PLAIN] / seconds[OURS]:.0%}"
    if LIMIT in seconds:
        cells["GB/s"] = f"{result.bandwidth(OURS) / 1e9:.0f}"
        cells["Of limit"] = f"{result.bandwidth(OURS) / result.bandwidth(LIMIT):.0%}"
    if DEFAULT in seconds:
        cells["Torch default"] = duration(seconds[DEFAULT])
    cells["Fastest peer"] = f"{duration(seconds[best])} ({best})"
    cells["Ratio"] = f"{result.ratio:.2f}x"
    if COMPILED in seconds:
        cells["torch.compile"] = duration(seconds[COMPILED])
    if result.kernel_seconds:
        cells["Our kernels"] = duration(result.kernel_seconds[OURS])
        cells["Its kernels"] = duration(result.kernel_seconds[best])
    return cells


def mean_ratio(label: str, results: list[Result]) -> str:
    ratios = [result.ratio for result in results]
    mean = statistics.geometric_mean(ratios)
    return f"- {label}: geometric mean {mean:.2f}x, least {min(ratios):.2f}x ({len(ratios)} cases)"


def markdown(results: list[Result]) -> Iterator[str]:
    yield "\n".join(f"- {name}: {value}" for name, value in describe().items())
    for title in dict.fromkeys(result.table for result in results):
        table = [result for result in results if result.table == title]
        yield f"\n### {title}\n"
        yield tabulate(map(row, table), headers="keys", tablefmt="github", disable_numparse=True)
        yield "\n" + mean_ratio("All", table)
        if title == SUITE and (fused := [result for result in table if "fused" in result.seconds]):
            yield mean_ratio("Those that torch fuses", fused)
