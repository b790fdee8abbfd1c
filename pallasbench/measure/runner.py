"""Takes cases through workers and into a Run."""

import itertools
import math
from collections.abc import Sequence
from typing import IO, Protocol

from pallasbench.errors import UsageError
from pallasbench.implementation import Case
from pallasbench.measure import environment
from pallasbench.measure.protocol import Settings
from pallasbench.measure.supervisor import OutOfTime, Supervisor
from pallasbench.results.record import Environment, Result, Run
from pallasbench.results.recorder import Recorder

CPU_MAX_BYTES = 64 * 2**20
CPU_MAX_FLOPS = 4 * 10**9


class Observer(Protocol):
    def begin(self, environment: Environment, total: int) -> None: ...

    def working(self, task: str, impl: str) -> None: ...

    def finished(self, result: Result) -> None: ...


def execute(
    cases: Sequence[Case],
    settings: Settings,
    recorder: Recorder,
    observer: Observer,
    log: IO[bytes],
    deadline: float = math.inf,
) -> Run:
    """Saves after every case, and again if interrupted. At `deadline`, it stops short."""
    kept = [(result.task, result.impl) for result in recorder.results]
    planned = [*kept, *((case.problem.task.name, case.implementation.name) for case in cases)]
    position = {key: index for index, key in enumerate(planned)}
    with Supervisor(settings, log, deadline) as supervisor:
        described = environment.describe(supervisor.ready, settings.seed)
        observer.begin(described, len(cases))

        def on_turn(case: Case) -> None:
            observer.working(case.problem.task.name, case.implementation.name)

        try:
            recorder.save(described, complete=False)
            for _, group in itertools.groupby(cases, key=lambda case: case.problem):
                for outcome in supervisor.run(list(group), on_turn):
                    recorder.add(outcome.result, outcome.ptx)
                    recorder.results.sort(key=lambda result: position[result.task, result.impl])
                    recorder.save(described, complete=False)
                    observer.finished(outcome.result)
        except OutOfTime:
            pass
        finally:
            run = recorder.save(described, complete=len(recorder.results) == len(planned))
    return run


def require_cpu_sized(cases: Sequence[Case]) -> None:
    for problem in (case.problem for case in cases):
        if problem.traffic_bytes > CPU_MAX_BYTES or problem.flops > CPU_MAX_FLOPS:
            raise UsageError(
                f"{problem.size} is too big for the CPU, and no GPU is in use ({problem.task.name} "
                f"is {problem.traffic_bytes / 1e6:,.0f} MB and {problem.flops / 1e9:,.1f} GFLOP); "
                f"use --size SMALL, or: pallasbench compile --gpu h100 --size {problem.size}"
            )
