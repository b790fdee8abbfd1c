"""Test the timer, check every kernel, then time them at LARGE beside their baselines.

Run it again with the same OUT to resume. With no GPU, it interprets and compiles instead.
"""

import argparse
import dataclasses
import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pallasbench
import pallasbench_baselines
from pallasbench import packages
from pallasbench.catalogue import Catalogue, Selection, Sources
from pallasbench.cli import doctor, execution, options
from pallasbench.cli.main import Parser, dispatch
from pallasbench.implementation import Case
from pallasbench.measure.cuda import gpu_present, require_gpu
from pallasbench.measure.protocol import Settings
from pallasbench.report import terminal
from pallasbench.results.files import write_json, write_text
from pallasbench.results.record import Environment, Result, Run
from pallasbench.results.recorder import Recorder
from pallasbench.results.statistics import too_short_to_compare
from pallasbench.toolchain.gpus import Mode

CHECK_TIMEOUT_S = 30  # Short, so that a family that hangs leaves time for the others.
SPEED_TIMEOUT_S = 120
_SOURCES = Sources((*Sources().modules, "pallasbench.edge_suite"))


@dataclass(frozen=True)
class _Stage:
    file: str
    cases: list[Case]
    settings: Settings


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="gpu_check.py", description=__doc__, allow_abbrev=False)
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder for the results")
    parser.add_argument("--tasks", nargs="+", default=[], metavar="NAME", help="names or patterns")
    parser.add_argument("--require-gpu", action="store_true", help="fail if there is no GPU")
    parser.add_argument(
        "--budget",
        type=options.seconds,
        default=450.0,
        metavar="SECONDS",
        help="stop after this long (default: 450)",
    )
    parser.set_defaults(command=_check)
    return dispatch(parser, argv)


def _check(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + args.budget
    if args.require_gpu:
        require_gpu()
    mode = Mode.GPU if gpu_present() else Mode.CPU
    stages = _stages(mode, args.tasks)
    recorders = [Recorder(args.out / stage.file, keep_ptx=False) for stage in stages]

    diagnosis = doctor.diagnose(mode)
    print(*doctor.describe(diagnosis), sep="\n", flush=True)
    timer = diagnosis.timer or "host"
    _set_aside_if_stale(args.out, _stamp(diagnosis.environment, timer), recorders)
    write_json(args.out / "doctor.json", dataclasses.asdict(diagnosis))

    runs = {}
    for stage, recorder in zip(stages, recorders, strict=True):
        stage = replace(stage, settings=replace(stage.settings, timer=timer))
        runs[stage.file] = _resume(stage, recorder, deadline)
    _summarise(runs, mode, diagnosis.copy_gbps)
    sound = all(run.complete and not run.failed for run in runs.values())
    return int(not sound or (mode == Mode.GPU and diagnosis.timer is None))


def _stages(mode: Mode, tasks: Sequence[str]) -> list[_Stage]:
    catalogue = Catalogue.load(_SOURCES)
    settings = Settings(mode=mode, sources=_SOURCES, timeout_s=SPEED_TIMEOUT_S)
    small = catalogue.select(Selection(size="SMALL", tasks=tasks))
    kernels = [case for case in small if not case.implementation.baseline]
    benchmarked = [case for case in small if "LARGE" in case.problem.task.sizes]
    large = [replace(case, problem=replace(case.problem, size="LARGE")) for case in benchmarked]

    # If time runs out, the kernels that take the most tuning should be the ones that were timed.
    large.sort(key=lambda case: -case.problem.flops)

    checking = replace(settings, sampling=None)
    if mode == Mode.GPU:
        checking = replace(checking, timeout_s=CHECK_TIMEOUT_S)
        return [_Stage("correctness.json", kernels, checking), _Stage("run.json", large, settings)]
    baselines = [case for case in benchmarked if case.implementation.baseline]
    stages = [
        _Stage("correctness.json", kernels, checking),
        _Stage("run.json", baselines, settings),
    ]
    if packages.CUDA_PLUGIN.installed:
        stages.append(_Stage("compile.json", large, replace(settings, mode=Mode.COMPILE)))
    return stages


def _resume(stage: _Stage, recorder: Recorder, deadline: float) -> Run:
    """A task's cases are timed together, so it is redone if any of them failed or is missing."""
    earlier = Run.read(recorder.path) if recorder.path.exists() else None
    results = earlier.results if earlier else []
    sound = {(r.task, r.impl) for r in results if not r.failed}
    redo = {
        case.problem.task.name
        for case in stage.cases
        if (case.problem.task.name, case.implementation.name) not in sound
    }
    if earlier and not redo:
        return replace(earlier, complete=True)
    recorder.results = [result for result in results if result.task not in redo]
    cases = [case for case in stage.cases if case.problem.task.name in redo]
    return execution.execute(cases, stage.settings, recorder, deadline)


def _stamp(environment: Environment, timer: str) -> str:
    """Changes with anything that would make earlier results unlike new ones."""
    digest = hashlib.sha256(f"{environment.device} {environment.versions} {timer}".encode())
    for package in (pallasbench, pallasbench_baselines):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _set_aside_if_stale(out: Path, stamp: str, recorders: Sequence[Recorder]) -> None:
    stamp_path = out / "stamp.txt"
    if stamp_path.is_file() and stamp_path.read_bytes().strip() == stamp.encode():
        return
    for path in (recorder.path for recorder in recorders if recorder.path.exists()):
        kept = path.rename(path.with_suffix(f".{path.stat().st_mtime_ns}.json"))
        print(f"The code, packages, device or timer changed; {path.name} is now {kept.name}")
    write_text(stamp_path, stamp + "\n")


def _summarise(runs: dict[str, Run], mode: Mode, copy_gbps: float | None) -> None:
    def share_of_copy(result: Result) -> str | None:
        # Only memory-bound cases, of a few FLOPs a byte, have a copy as their ceiling.
        if not (copy_gbps and result.gbps) or result.flops > 20 * result.traffic_bytes:
            return None
        return None if too_short_to_compare(result) else f"{result.gbps / copy_gbps:.0%}"

    if mode == Mode.GPU:
        columns = {**terminal.TIME_COLUMNS, "of a copy": share_of_copy}
        terminal.print_results(runs["run.json"].results, columns)
    else:
        terminal.print_results(runs.get("compile.json", runs["run.json"]).results, {})
        print("There is no GPU here, so no kernel's speed was measured.")
    for file, run in runs.items():
        for result in run.results:
            if result.reason:
                print(f"{file}: {terminal.explanation(result)}")
    for file, run in runs.items():
        print(f"{file}: {terminal.tally(run)}")
