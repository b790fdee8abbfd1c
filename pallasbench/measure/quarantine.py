"""Keeps cases that are known to hang from running, and leaves them in sight."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from pallasbench.history.settings import GateSettings
from pallasbench.implementation import Case
from pallasbench.measure import outcomes
from pallasbench.measure.outcomes import Outcome
from pallasbench.measure.protocol import Ready
from pallasbench.measure.runner import RunGroup
from pallasbench.measure.supervisor import Supervisor
from pallasbench.results.action import series_name
from pallasbench.results.record import Result, Status


def reason_for(settings: GateSettings, case: Result, timer: str | None) -> str | None:
    return settings.quarantined(series_name(replace(case, timer=timer)), case.device)


def refusal(settings: GateSettings, case: Case, ready: Ready) -> Result | None:
    result = outcomes.new_result(case, ready.target)
    reason = reason_for(settings, result, ready.timer)
    return outcomes.failed(result, Status.UNSUPPORTED, reason) if reason else None


def guarding(settings: GateSettings, run_group: RunGroup) -> RunGroup:
    def run(
        supervisor: Supervisor, cases: Sequence[Case], on_turn: Callable[[Case], None]
    ) -> Iterator[Outcome]:
        refusals = [refusal(settings, case, supervisor.ready) for case in cases]
        yield from map(Outcome, filter(None, refusals))
        free = [case for case, refused in zip(cases, refusals, strict=True) if not refused]
        yield from run_group(supervisor, free, on_turn)

    return run
