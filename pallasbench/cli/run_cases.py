"""Check and time the selected cases."""

import argparse
import secrets
import sys
from pathlib import Path

from pallasbench import packages
from pallasbench.cli import options
from pallasbench.errors import UsageError
from pallasbench.toolchain.gpus import Mode

MAX_CALLS = 100_000
MAX_SEED = 2**31 - 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser, default_size="MEDIUM on a GPU, else SMALL")
    options.add_execution(parser)
    parser.add_argument(
        "--action-json",
        "--pytest-benchmark-json",
        type=Path,
        metavar="PATH",
        help="also write customSmallerIsBetter JSON, for github-action-benchmark",
    )
    parser.add_argument(
        "--n-trials",
        type=options.whole_number(1, MAX_CALLS),
        metavar="N",
        help="samples a case (default: until the median is known to 0.5%%, or time is up)",
    )
    parser.add_argument(
        "--n-warmup",
        type=options.whole_number(0, MAX_CALLS),
        default=10,
        metavar="N",
        help="untimed calls before sampling (default: 10)",
    )
    parser.add_argument(
        "--timer", choices=("cupti", "host"), help="default: cupti on a GPU, where it is installed"
    )
    parser.add_argument(
        "--seed", type=options.whole_number(0, MAX_SEED), help="for the inputs (default: a new one)"
    )
    parser.add_argument("--correctness-only", action="store_true", help="time nothing")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--interpret", action="store_true", help="run as if there were no GPU")
    where.add_argument("--require-gpu", action="store_true", help="fail if there is no GPU")
    parser.add_argument(
        "--gpu",
        type=str.lower,
        choices=options.GPU_NAMES,
        help="whose kernels to interpret (default: h100)",
    )


def main(args: argparse.Namespace) -> int:
    from pallasbench.cli import execution
    from pallasbench.measure.protocol import Settings
    from pallasbench.measure.runner import require_cpu_sized
    from pallasbench.measure.sampling import Sampling
    from pallasbench.results.recorder import Recorder

    mode = _mode(args)
    sources, cases = execution.select(args, "MEDIUM" if mode == Mode.GPU else "SMALL")
    execution.require_packages(cases, args.impls, mode)
    if mode == Mode.CPU:
        require_cpu_sized(cases)
    settings = Settings(
        mode=mode,
        gpu=args.gpu or "h100",
        sources=sources,
        seed=secrets.randbelow(MAX_SEED) if args.seed is None else args.seed,
        timer=args.timer,
        sampling=None if args.correctness_only else Sampling(args.n_trials, args.n_warmup),
        timeout_s=args.timeout,
    )
    recorder = Recorder(args.output_dir / "run.json", args.action_json)
    run = execution.execute(cases, settings, recorder)
    if args.action_json and not any(result.timed for result in run.results):
        print(f"Nothing was timed, so there is no {args.action_json}", file=sys.stderr)
    return execution.conclude(run, recorder, args.json)


def _mode(args: argparse.Namespace) -> Mode:
    from pallasbench.measure.cuda import gpu_present, require_gpu

    if args.require_gpu:
        require_gpu()
    if args.interpret or not gpu_present():
        if args.timer == "cupti":
            raise UsageError("--timer cupti needs a GPU")
        return Mode.CPU
    if args.gpu:
        raise UsageError("--gpu chooses whose kernels to interpret; add --interpret, or drop it")
    if args.timer == "cupti" and not packages.CUPTI.installed:
        raise UsageError(f"--timer cupti: {packages.CUPTI.advice}")
    return Mode.GPU
