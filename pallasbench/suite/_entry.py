"""One line of the suite."""

from collections.abc import Callable
from typing import Any

from pallasbench.implementation import Implementation


def pallas(task: str, kernel: Callable[..., Any], config: Any) -> Implementation:
    return Implementation(
        name="pallas",
        task=task,
        function=kernel,
        configure=config.choose,
        candidates=getattr(config, "candidates", None),
    )
