"""How a query scores a key, and which keys it sees."""

from dataclasses import dataclass

from pallasbench.errors import Unsupported


@dataclass(frozen=True)
class Scoring:
    """A score is `scale * q.k`, and then `softcap * tanh(score / softcap)` if there is a cap.

    Attributes:
        causal: The last query sees the last key, and each query before it one key fewer.
        window: A query sees only this many keys, ending with the last that `causal` allows it.
    """

    scale: float
    causal: bool = False
    window: int | None = None
    softcap: float | None = None

    def __post_init__(self) -> None:
        if self.window is not None and (self.window < 1 or not self.causal):
            raise Unsupported(f"a window needs causal=True and at least one key; got {self}")
        if not self.scale > 0 or (self.softcap is not None and not self.softcap > 0):
            raise Unsupported(f"attention needs its scale and softcap to be positive; got {self}")
