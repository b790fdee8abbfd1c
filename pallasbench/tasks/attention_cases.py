"""FlashAttention's 33 nightly cases, whose shapes are LARGE's, and those that serving adds.

A name's "4k" or "16k" is its KV length at MEDIUM and LARGE. At SMALL, where twins would be alike,
the longer one takes awkward lengths.
"""

from collections.abc import Callable, Iterator

from pallasbench.task import Task
from pallasbench.tasks import attention_forms as forms
from pallasbench.tasks.attention import lengths
from pallasbench.tasks.attention_forms import Sizes

_TOKENS = 32768
_CONTEXTS = {"4k": 4096, "16k": 16384}
_SMALL = {  # Batch, queries, keys and heads, by context and by whether it is causal.
    ("4k", False): (1, 128, 256, 2),
    ("4k", True): (1, 256, 256, 1),
    ("16k", False): (1, 136, 200, 1),  # No tile divides either length.
    ("16k", True): (1, 200, 136, 1),  # Nor these, and 64 rows see no key.
}
_LATENT = {"kv_heads": 1, "value_dim": 512}


def _sizes(small: dict[str, int], medium: dict[str, int], large: dict[str, int]) -> Sizes:
    return {"SMALL": small, "MEDIUM": medium, "LARGE": large}


def _canonical(
    form: Callable[..., Task], name: str, heads: int, head_dim: int, **value_dim: int
) -> Iterator[Task]:
    """MEDIUM is a quarter of the work, taken from the batch as far as it goes."""
    for (context, causal), small in _SMALL.items():
        length = _CONTEXTS[context]
        batch = _TOKENS // length
        fewer = max(batch // 4, 1)
        medium = (fewer, length, length, batch * heads // (4 * fewer))
        shapes = (small, medium, (batch, length, length, heads))
        sizes = _sizes(*(lengths(*shape, head_dim) | value_dim for shape in shapes))
        yield form(name.format(context + "_causal" * causal), sizes, causal=causal)


def _mha(form: Callable[..., Task], suffix: str = "") -> Iterator[Task]:
    for head_dim in (64, 128, 256):
        yield from _canonical(form, f"L3/mha_d{head_dim}_{{}}{suffix}", 2048 // head_dim, head_dim)


def _mla(name: str, *shapes: tuple[int, int, int, int]) -> Task:
    return forms.mla(name, _sizes(*(lengths(*shape, 64) | _LATENT for shape in shapes)))


def _grouped(batch: int, queries: int, keys: int, heads: int, kv_heads: int) -> dict[str, int]:
    return lengths(batch, queries, keys, heads, 128) | {"kv_heads": kv_heads}


def _heads(heads: int, kv_heads: int) -> dict[str, int]:
    return {"heads": heads, "kv_heads": kv_heads, "head_dim": 128}


# Serving's heads are those of Llama 3 8B and 70B.
_GQA = _sizes(
    _grouped(1, 128, 136, 4, 2), _grouped(2, 4096, 4096, 32, 8), _grouped(4, 8192, 8192, 64, 8)
)
_DECODE = _sizes(
    _grouped(2, 1, 328, 8, 2), _grouped(16, 1, 4096, 32, 8), _grouped(64, 1, 8192, 64, 8)
)
_PAGED = _sizes(
    forms.paged_size(3, 150, 128, **_heads(8, 2)),
    forms.paged_size(16, 4096, 128, **_heads(32, 8)),
    forms.paged_size(64, 4096, 128, **_heads(64, 8)),
)
_VARLEN = _sizes(
    forms.varlen_size(400, 4, **_heads(2, 1)),
    forms.varlen_size(8192, 8, **_heads(32, 8)),
    forms.varlen_size(_TOKENS, 16, **_heads(32, 8)),
)
_WINDOWED = _sizes(  # Gemma 2 27B's heads and window.
    _grouped(1, 360, 360, 1, 1) | {"window": 100},
    _grouped(1, 8192, 8192, 32, 16) | {"window": 4096},
    _grouped(2, 16384, 16384, 32, 16) | {"window": 4096},
)
_SOFTCAP = 5.0  # Gemma's 50 costs the same, but would leave scores of about 1 as they are.

FORMS: dict[str, tuple[Task, ...]] = {
    "forward": (
        *_mha(forms.forward),
        *_canonical(forms.forward, "L3/deepseek_{}", 16, 192, value_dim=128),
        forms.forward("L3/gqa", _GQA, causal=True),
        forms.forward("L3/sliding_window", _WINDOWED, causal=True, softcap=_SOFTCAP),
    ),
    "backward": (
        *_mha(forms.backward, "_backward"),
        forms.backward("L3/gqa_backward", _GQA, causal=True),
    ),
    "mla": (
        _mla("L3/mla_decode_4k", (2, 1, 128, 128), (32, 1, 4096, 128), (128, 1, 4096, 128)),
        _mla("L3/mla_decode_16k", (1, 1, 200, 64), (32, 1, 16384, 128), (128, 1, 16384, 128)),
        _mla("L3/mla_decode_64k", (1, 1, 512, 64), (32, 1, 65536, 128), (128, 1, 65536, 128)),
        _mla("L3/mla_prefill_4k", (1, 4, 136, 64), (1, 4096, 4096, 128), (8, 4096, 4096, 128)),
        _mla("L3/mla_prefill_16k", (1, 10, 8, 64), (1, 16384, 16384, 64), (2, 16384, 16384, 128)),
    ),
    "varlen": (forms.varlen("L3/varlen", _VARLEN, causal=True),),
    "decode": (forms.forward("L3/gqa_decode", _DECODE),),
    "paged": (forms.paged("L3/paged_decode", _PAGED),),
}
TASKS = tuple(task for tasks in FORMS.values() for task in tasks)
