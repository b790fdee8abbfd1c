"""The table at the end of a run."""

import itertools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from pallasbench.results.record import (
    Environment,
    Evidence,
    Result,
    Run,
    Speedup,
    Status,
    Verdict,
)

type Columns = Mapping[str, Callable[[Result], str | None]]

_MARKS = {Verdict.SAME: "~", Verdict.CANNOT_TELL: "?"}


def console() -> Console:
    """Standard output. Text is never read as markup, and a log is never squeezed to 80 columns."""
    width = None if sys.stdout.isatty() else 200
    return Console(markup=False, emoji=False, highlight=False, width=width)


def headline(environment: Environment) -> str:
    if environment.mode == "compile":
        return f"Compiling for {environment.target}. Nothing is run."
    if environment.mode == "cpu":
        return (
            f"No GPU in use. GPU kernels are interpreted as for {environment.target} and not "
            "timed; all else runs on the CPU."
        )
    return f"Running on {environment.device}, driver {environment.driver}."


def standing(result: Result) -> str:
    if result.status != Status.OK:
        return result.status
    if result.timed:
        return "timed on CPU" if result.device == "cpu" else "measured"
    if result.compile_s is not None and result.tolerance_used is not None:
        return "checked"  # Run natively, with timing switched off.
    return result.evidence or Evidence.INTERPRETED


def duration(microseconds: float) -> str:
    if microseconds >= 10_000:
        return f"{microseconds / 1000:,.1f} ms"
    return f"{microseconds:,.1f} us"


def make_table(headers: Sequence[str], rows: Iterable[Sequence[str]], labels: int) -> Table:
    """The first `labels` columns are text, and the rest are figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < labels else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def print_run(run: Run) -> None:
    compiled = run.environment.mode == "compile"
    print_results(run.results, _BUILD_COLUMNS if compiled else TIME_COLUMNS)
    for note in _notes(run):
        console().print(note, soft_wrap=True)


def print_results(results: Sequence[Result], columns: Columns) -> None:
    """Columns that no result fills are left out."""
    used = {name: cell for name, cell in columns.items() if any(map(cell, results))}
    headers = ["impl", "result", *used]
    by_task: dict[str, list[list[str]]] = {}
    for result in results:
        figures = (cell(result) or "" for cell in used.values())
        by_task.setdefault(result.task, []).append([result.impl, standing(result), *figures])

    out = console()
    named = (
        ["" if i else task, *row] for task, rows in by_task.items() for i, row in enumerate(rows)
    )
    table = make_table(["task", *headers], named, labels=3)
    if out.measure(table, options=out.options.update_width(1000)).maximum <= out.width:
        out.print(table, "")
        return
    for task, rows in by_task.items():  # On a narrow terminal, the task's name gets its own line.
        out.print(task, make_table(headers, rows, labels=2), "")


def explanation(result: Result) -> str:
    return f"{result.task} {result.impl}: {result.status}: {result.reason}"


def tally(run: Run) -> str:
    counts = {status: sum(r.status == status for r in run.results) for status in Status}
    summary = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    return f"{summary or 'No results'}{'' if run.complete else '; the run did not finish'}."


def _ratio(speedup: Speedup | None) -> str | None:
    return f"{_MARKS.get(speedup.verdict, '')}{speedup.ratio:.2f}x" if speedup else None


def _notes(run: Run) -> Iterable[str]:
    for r in run.results:
        if r.reason:
            yield explanation(r)
        if r.throttle_reasons:
            reasons = ", ".join(r.throttle_reasons)
            yield f"{r.task} {r.impl}: throttled in {r.throttled_share:.0%} of batches: {reasons}"
        if r.wgmma_serialized:
            yield f"{r.task} {r.impl}: ptxas serialised its wgmma instructions"
    if any(s.verdict in _MARKS for r in run.results for s in r.speedups):
        yield "~ within noise; ? cannot tell (always throttled, or too few samples)"
    for impl, scores in itertools.groupby(run.fast_p, key=lambda score: score.impl):
        yield f"{impl}: " + ", ".join(f"fast_{score.p:g} {score.share:.0%}" for score in scores)
    if timed := next((r for r in run.results if r.timed), None):
        where = "These are CPU times, and say nothing about a GPU. " * (timed.device == "cpu")
        yield f"{where}Timer: {timed.timer}, {timed.cache} cache."
    yield tally(run)


def _number(value: float | None, spec: str = ",") -> str | None:
    return None if value is None else format(value, spec)


def _rate(value: float | None) -> str | None:
    return _number(value, ",.0f" if value and value >= 100 else ".3g")


def _interval(r: Result) -> str | None:
    return f"{r.spread_us / r.median_us:.1%}" if r.spread_us and r.median_us else None


TIME_COLUMNS: Columns = {
    "median": lambda r: duration(r.median_us) if r.median_us else None,
    "±": _interval,
    "TFLOP/s": lambda r: _rate(r.tflops),
    "GB/s": lambda r: _rate(r.gbps),
    "roofline": lambda r: _number(r.roofline_share, ".0%"),
    "vs xla": lambda r: _ratio(next((s for s in r.speedups if s.baseline == "xla"), None)),
    "vs best": lambda r: _ratio(r.speedups[0] if r.speedups else None),
}

_BUILD_COLUMNS: Columns = {
    "regs": lambda r: _number(r.registers),
    "spill B": lambda r: _number(r.spill_bytes),
    "smem B": lambda r: _number(r.smem_bytes),
    "instructions": lambda r: " ".join(f"{k}:{n}" for k, n in (r.instructions or {}).items()),
    "fingerprint": lambda r: r.fingerprint and r.fingerprint[:8],
}
