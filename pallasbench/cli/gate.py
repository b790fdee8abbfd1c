"""Judge a run against its history, and fail on a regression."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from pallasbench.cli import options
from pallasbench.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("result", type=Path, metavar="RESULT", help="a run.json or an action JSON")
    parser.add_argument(
        "--history", type=Path, required=True, metavar="FILE", help="a data.js, or our own JSONL"
    )
    parser.add_argument("--suite", help="default: the one that shares the most series with RESULT")
    parser.add_argument(
        "--partial", action="store_true", help="RESULT holds only some series; none is missing"
    )
    options.add_gate(parser)
    parser.add_argument("--accept", metavar="REASON", help="take the red levels as the baseline")
    parser.add_argument(
        "--series",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="with --accept: only these, be they red or suspect",
    )
    parser.add_argument("--report", type=Path, metavar="PATH", help="also write the JSON here")
    options.add_json(parser, "the verdicts")


def main(args: argparse.Namespace) -> int:
    from pallasbench.history import accepted, gate, reading
    from pallasbench.results.files import write_json

    _validate(args)
    settings, acceptances = options.gate_settings(args), accepted.read(args.accepted)
    result, history = reading.read_result(args.result), reading.read_history(args.history)
    suite = gate.suite_for(result, history, args.suite)
    earlier = [] if suite is None else gate.runs_before(result, history[suite])
    command = _command(args)

    ledger = gate.ledger_for(result, earlier, settings, acceptances)
    judgement = gate.judge(ledger, suite=suite, partial=args.partial, command=command)
    if args.accept:
        if new := gate.accept(ledger, judgement.findings, args.accept, args.series):
            accepted.write(args.accepted, acceptances := [*acceptances, *new])
            ledger = gate.ledger_for(result, earlier, settings, acceptances)
            judgement = gate.judge(ledger, suite=suite, partial=args.partial, command=command)
        done = f"Accepted {len(new)} series; commit {args.accepted}"
        print(done if new else "There is nothing to accept", file=sys.stderr)

    if args.report:
        write_json(args.report, dataclasses.asdict(judgement))
    if args.json:
        print(json.dumps(dataclasses.asdict(judgement)))
    else:
        from pallasbench.report.verdicts import describe

        print(*describe(judgement), sep="\n")
    return int(judgement.failed)


def _validate(args: argparse.Namespace) -> None:
    if args.accept is not None and not args.accept.strip():
        raise UsageError("--accept needs a reason, for whoever reviews it")
    if args.series and not args.accept:
        raise UsageError("--series chooses what --accept takes; add that, or drop it")
    read = (args.result, args.history, args.accepted, args.settings or args.result)
    if args.report and args.report.resolve() in (path.resolve() for path in read):
        raise UsageError(f"--report would overwrite {args.report}; give it another name")


def _command(args: argparse.Namespace) -> list[str]:
    """This one again, as far as it decides the verdicts."""
    from pallasbench.history.accepted import DEFAULT_PATH

    flags = {
        "history": args.history,
        "suite": args.suite,
        "settings": args.settings,
        "accepted": None if args.accepted == DEFAULT_PATH else args.accepted,
        "alert-threshold": args.alert_threshold and f"{args.alert_threshold:g}",
    }
    given = (f"--{name}={value}" for name, value in flags.items() if value)
    return ["pallasbench", "gate", str(args.result), *given, *["--partial"] * args.partial]
