"""Searches the selected cases one after another, saving every step and storing every winner."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Protocol

from pallasbench.history.settings import GateSettings
from pallasbench.implementation import Case
from pallasbench.measure import environment, quarantine
from pallasbench.measure.protocol import Settings
from pallasbench.measure.supervisor import OutOfTime, Supervisor
from pallasbench.results.record import Environment
from pallasbench.tuning import notebook, store, winners
from pallasbench.tuning.notebook import Decision, Notebook
from pallasbench.tuning.search import Search


class Observer(Protocol):
    def begin(self, environment: Environment, total: int) -> None: ...

    def working(self, task: str, impl: str) -> None: ...

    def advance(self, line: str) -> None: ...

    def say(self, line: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Plan:
    cases: Sequence[Case]
    settings: Settings
    store_path: Path
    progress_folder: Path
    retune: bool = False  # Whether to search cases whose stored winner is up to date.
    rules: GateSettings = field(default_factory=GateSettings)  # For their quarantine.


@dataclass(frozen=True)
class Summary:
    """`notebooks` holds the cases that were decided."""

    environment: Environment
    notebooks: list[Notebook]
    complete: bool

    @property
    def faulty(self) -> bool:
        return any(found.faulty for found in self.notebooks)


def tunable(cases: Sequence[Case]) -> list[Case]:
    return [c for c in cases if c.implementation.configure and c.implementation.candidates]


def tune(plan: Plan, observer: Observer, log: IO[bytes], deadline: float) -> Summary:
    """Progress is kept until every case is decided. At `deadline`, it stops short."""
    decided = []
    with Supervisor(plan.settings, log, deadline) as supervisor:
        described = environment.describe(supervisor.ready, plan.settings.seed)
        stamp = environment.stamp(described, plan.settings.sources)
        refusals = [quarantine.refusal(plan.rules, case, supervisor.ready) for case in plan.cases]
        cases = [case for case, refused in zip(plan.cases, refusals, strict=True) if not refused]
        observer.begin(described, len(cases))
        for refused in filter(None, refusals):
            observer.say(f"{refused.task} {refused.impl}: {refused.reason}")
        with contextlib.suppress(OutOfTime):
            for case in cases:
                decided.append(found := _decide(case, plan, supervisor, stamp, observer))
                observer.advance(f"{found.task} {found.impl}: {found.decision}")
    if complete := len(decided) == len(cases):
        for case in cases:
            key = winners.key_of(case, described.target)
            notebook.path_in(plan.progress_folder, key).unlink(missing_ok=True)
    return Summary(described, decided, complete)


def _decide(
    case: Case, plan: Plan, supervisor: Supervisor, stamp: str, observer: Observer
) -> Notebook:
    key = winners.key_of(case, supervisor.ready.target.gpu.model)
    path = notebook.path_in(plan.progress_folder, key)
    blank = Notebook(key.task, key.impl, stamp, plan.settings.timeout_s)
    found = notebook.resume(path, blank) or blank
    if found is blank and path.exists():
        observer.say(
            f"{key.task} {key.impl}: its saved progress is stale or damaged; starting over"
        )

    def on_step(text: str) -> None:
        observer.working(key.task, f"{key.impl}: {text}")

    stored = store.read(plan.store_path).get(key)
    if found.entry and not stored:  # It was decided earlier, but the file has been reverted since.
        store.add(plan.store_path, found.entry)
    search = Search(case, supervisor, found, on_step)
    while found.decision is None:
        search.step(None if plan.retune else stored)
        if found.decision == Decision.CURRENT:
            break  # Not saved, since it holds only for as long as the entry does.
        if found.entry:
            store.add(plan.store_path, found.entry)
        found.save(path)
    return found
