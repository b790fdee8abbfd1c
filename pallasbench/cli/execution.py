"""The steps that commands share between their flags and their table."""

import argparse
import json
import math
from collections.abc import Sequence

from pallasbench import packages
from pallasbench.candidate import Candidate
from pallasbench.catalogue import Catalogue, Selection, Sources
from pallasbench.errors import UsageError
from pallasbench.implementation import Case
from pallasbench.measure import runner
from pallasbench.measure.protocol import Settings
from pallasbench.report import terminal
from pallasbench.report.progress import ProgressReport
from pallasbench.results.files import require_writable
from pallasbench.results.record import Run
from pallasbench.results.recorder import Recorder
from pallasbench.toolchain.gpus import Mode

LOG_NAME = "workers.log"


def select(args: argparse.Namespace, default_size: str) -> tuple[Sources, list[Case]]:
    sources = Sources(candidates=tuple(map(Candidate.parse, args.candidate)))
    selection = Selection(
        size=args.size or default_size,
        dtype=args.dtype,
        levels=args.levels,
        tasks=args.tasks,
        categories=args.category,
        impls=args.impls,
    )
    return sources, Catalogue.load(sources).select(selection)


def require_packages(cases: Sequence[Case], named: Sequence[str], mode: Mode) -> None:
    """An implementation that was asked for by name may not just turn out `unsupported`."""
    for implementation in (case.implementation for case in cases):
        missing = packages.first_missing(implementation.runtime.packages(mode))
        if missing and implementation.name in named:
            raise UsageError(f"--impls {implementation.name}: {missing}")


def execute(
    cases: Sequence[Case], settings: Settings, recorder: Recorder, deadline: float = math.inf
) -> Run:
    """Runs with a progress report. Whatever the workers print goes to a log beside the run."""
    log_path = recorder.path.with_name(LOG_NAME)
    require_writable(log_path)
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("a+b") as log, ProgressReport() as progress:
        return runner.execute(cases, settings, recorder, progress, log, deadline)


def conclude(run: Run, recorder: Recorder, as_json: bool) -> int:
    """Prints the run, and gives the exit status."""
    if as_json:
        print(json.dumps(run.to_json()))
    else:
        terminal.print_run(run)
        print(f"Wrote {recorder.path}" + f"; tracebacks are in {LOG_NAME} beside it" * run.failed)
    return int(run.failed)
