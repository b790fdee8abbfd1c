"""Attention at the sizes of the other tasks' models, over (batch, length, heads, head_dim)."""

from pallasbench.task import Operand, Task
from pallasbench.tasks.attention_formulas import attention, attention_flops
from pallasbench.tasks.models import MODELS
from pallasbench.tasks.softmax import softmax

_TOKENS = 8192


def lengths(batch: int, queries: int, keys: int, heads: int, head_dim: int) -> dict[str, int]:
    return {"batch": batch, "queries": queries, "keys": keys, "heads": heads, "head_dim": head_dim}


_QUERIES, _KEYS = Operand("batch queries heads head_dim"), Operand("batch keys heads head_dim")

FLASH_ATTENTION = Task(
    name="L3/flash_attention",
    category="attention",
    reference=attention,
    inputs=(_QUERIES, _KEYS, _KEYS),
    outputs=(_QUERIES,),
    sizes={"SMALL": lengths(1, 256, 384, 3, 128)}
    | {
        size: lengths(_TOKENS // m.context, m.context, m.context, m.heads, m.head_dim)
        for size, m in MODELS.items()
    },
    flops=attention_flops,
    independent="batch heads queries",
)

QK_SOFTMAX = Task(
    name="L2/qk_softmax",
    category="attention",
    reference=lambda q, k: softmax(q @ k.mT / q.shape[-1] ** 0.5),
    inputs=(Operand("heads queries head_dim"), Operand("heads keys head_dim")),
    outputs=(Operand("heads queries keys"),),
    sizes={
        size: {"heads": heads, "queries": queries, "keys": keys, "head_dim": 128}
        for size, heads, queries, keys in (
            ("SMALL", 2, 128, 384),
            ("MEDIUM", 32, 2048, 2048),
            ("LARGE", 64, 4096, 4096),
        )
    },
    flops=lambda heads, queries, keys, head_dim: 2 * heads * queries * keys * head_dim,
    independent="heads queries",
)

TASKS = (QK_SOFTMAX, FLASH_ATTENTION)
