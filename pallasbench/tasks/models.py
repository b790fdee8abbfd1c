"""The models whose layers give MEDIUM and LARGE their shapes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Model:
    hidden: int
    mlp: int
    heads: int
    head_dim: int
    context: int  # Tokens in a sequence.
    tokens: int  # Tokens in a batch.


LLAMA_8B = Model(hidden=4096, mlp=14336, heads=32, head_dim=128, context=4096, tokens=8192)
LLAMA_70B = Model(hidden=8192, mlp=28672, heads=64, head_dim=128, context=8192, tokens=32768)
VOCABULARY = 128_256  # Of both.
MODELS = {"MEDIUM": LLAMA_8B, "LARGE": LLAMA_70B}

# Sizes for tasks over "rows columns". SMALL's width is a multiple of no tile.
_FEW_ROWS = {"SMALL": {"rows": 16, "columns": 5000}}
HIDDEN_STATES = _FEW_ROWS | {
    size: {"rows": m.tokens, "columns": m.hidden} for size, m in MODELS.items()
}
ATTENTION_SCORES = _FEW_ROWS | {  # Of four heads.
    size: {"rows": 4 * m.context, "columns": m.context} for size, m in MODELS.items()
}
VOCABULARY_LOGITS = _FEW_ROWS | {  # A quarter of a batch, as a chunked loss takes them.
    size: {"rows": m.tokens // 4, "columns": VOCABULARY} for size, m in MODELS.items()
}
