"""The gate's verdicts as lines for a terminal or a log."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pallasbench.history.gate import Alert
from pallasbench.history.judgement import Finding, Judgement, Verdict
from pallasbench.history.snapshots import History

MOST_LISTED = 10  # For each verdict, of those that do not fail.


def describe(judgement: Judgement) -> Iterator[str]:
    listed = Counter[Verdict]()
    for finding in judgement.findings:
        if finding.fails:
            yield from map(_printable, (_headline(finding), *_details(finding), ""))
        elif finding.verdict != Verdict.UNCHANGED:
            listed[finding.verdict] += 1
            if listed[finding.verdict] <= MOST_LISTED:
                yield _printable(_headline(finding))
                yield from (_printable(f"    changed    {change}") for change in finding.changes)
    for verdict, count in listed.items():
        if count > MOST_LISTED:
            yield f"... and {count - MOST_LISTED} more {verdict}; --json lists them all"
    yield from (f"warning: {warning}" for warning in judgement.warnings)
    counts = Counter(finding.verdict for finding in judgement.findings)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
    yield f"{'Failed' if judgement.failed else 'Passed'}: {tally or 'nothing was timed'}"


def describe_replay(history: History, alerts: Sequence[Alert]) -> Iterator[str]:
    for suite, run, name in alerts:
        yield _printable(f"run {run} ({_short(history[suite][run].commit)}) of {suite}: {name}")
    failing = len({(alert.suite, alert.run) for alert in alerts})
    runs = sum(map(len, history.values()))
    yield f"{len(alerts)} regressions, which begin to fail in {failing} of {runs} runs"


def change(finding: Finding) -> str | None:
    """As in "+12.0% (100 -> 112 us; noise band 3.0%)", where + is worse."""
    if finding.slowdown is None:
        return None
    band = f"; noise band {finding.band:.1%}" if finding.band else ""
    values = f"{finding.reference:.4g} -> {finding.value:.4g} {finding.unit}"
    return f"{finding.slowdown:+.1%} ({values}{band})"


def _headline(finding: Finding) -> str:
    verdict = finding.verdict.upper() if finding.fails else finding.verdict
    return ": ".join(filter(None, (verdict, finding.name, change(finding), finding.reason)))


def _details(finding: Finding) -> Iterator[str]:
    if finding.last_good:
        yield f"    commits    {_short(finding.last_good)}..{_short(finding.first_bad)}"
    yield from (f"    changed    {change}" for change in finding.changes)
    if finding.reproduce:
        yield f"    reproduce  {finding.reproduce}"
    if finding.accept:
        yield f"    accept     {finding.accept}"


def _short(commit: str | None) -> str:
    return commit[:10] if commit else "HEAD"


def _printable(line: str) -> str:
    """A name must not move the cursor, or start a line that a CI runner would take as a command."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line).replace("##[", "## [")
