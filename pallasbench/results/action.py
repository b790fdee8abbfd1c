"""github-action-benchmark's customSmallerIsBetter format."""

from pathlib import Path

from pallasbench.results.files import write_json
from pallasbench.results.record import Result, Run


def write(run: Run, path: Path) -> None:
    """With nothing timed there is no file, since the action rejects `[]`."""
    entries = [_entry(result) for result in run.results if result.timed]
    if entries:
        write_json(path, entries)
    else:
        path.unlink(missing_ok=True)  # Or an earlier run's would be published again.


def series_name(result: Result) -> str:
    """The action compares whatever shares a name, so all that makes times unlike is part of it."""
    shape = "x".join(map(str, result.shape.values()))
    return f"{result.task} {result.impl} {shape} {result.dtype} ({result.device}, {result.timer})"


def _entry(result: Result) -> dict[str, str | float]:
    assert result.median_us is not None
    extra = [
        f"device: {result.device}",
        f"throughput: {result.tflops:.4g} TFLOP/s, {result.gbps:.4g} GB/s",
        "shape: " + ", ".join(f"{axis}={length}" for axis, length in result.shape.items()),
        f"timer: {result.timer}, {result.cache} cache, {len(result.samples_us)} samples",
    ]
    if result.throttle_reasons:
        extra.append(f"throttled: {', '.join(result.throttle_reasons)}")
    return {
        "name": series_name(result),
        "unit": "us",
        "value": round(result.median_us, 3),
        "range": f"± {result.spread_us:.3f}",  # The one spelling that the action parses.
        "extra": "\n".join(extra),
    }
