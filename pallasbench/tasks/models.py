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
MODELS = {"MEDIUM": LLAMA_8B, "LARGE": LLAMA_70B}
