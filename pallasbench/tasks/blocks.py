"""Whole blocks of a model, each of several kernels."""

import jax
import jax.numpy as jnp

from pallasbench.task import Operand, Shape, Task
from pallasbench.tasks.attention_formulas import attention, attention_flops
from pallasbench.tasks.elementwise import silu
from pallasbench.tasks.models import MODELS
from pallasbench.tasks.normalization import rmsnorm
from pallasbench.tasks.operands import gains, weights


def gated_mlp(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    return (silu(x @ gate) * (x @ up)) @ down


def multi_head_attention(x: jax.Array, *projections: jax.Array, causal: bool = False) -> jax.Array:
    """The projections are those of Q, K, V and the output."""
    q, k, v = (jnp.einsum("bsx,xhd->bshd", x, w) for w in projections[:3])
    return jnp.einsum("bshd,hdx->bsx", attention(q, k, v, causal=causal), projections[3])


def transformer_block(x: jax.Array, *parameters: jax.Array) -> jax.Array:
    """A Llama layer without RoPE: a scale and four projections, then a scale and three more."""
    attention_scale, *projections, mlp_scale, gate, up, down = parameters
    x += multi_head_attention(rmsnorm(x, attention_scale), *projections, causal=True)
    return x + gated_mlp(rmsnorm(x, mlp_scale), gate, up, down)


def triangle_update(pairs: jax.Array, mask: jax.Array) -> jax.Array:
    edges = pairs * mask[..., None]
    return pairs + jnp.einsum("ikc,kjc->ijc", edges, edges)


def _attention_flops(
    batch: int, length: int, hidden: int, heads: int, head_dim: int, *, causal: bool = False
) -> int:
    projections = 8 * batch * length * hidden * heads * head_dim
    return projections + attention_flops(batch, length, length, heads, head_dim, causal=causal)


def _block_flops(mlp: int, **rest: int) -> int:
    in_mlp = 6 * rest["batch"] * rest["length"] * rest["hidden"] * mlp
    return in_mlp + _attention_flops(**rest, causal=True)


def _query_weights(key: jax.Array, shape: Shape, hidden: int) -> jax.Array:
    """Larger, so that attention picks out a few keys and its output does not average away."""
    return 1.5 * weights(key, shape, hidden)


def _sizes(axes: str) -> dict[str, dict[str, int]]:
    # Sequences are of 2,048 tokens, so that the reference can hold one's scores in f64.
    sizes = {
        "SMALL": {"batch": 1, "length": 256, "hidden": 128, "heads": 2, "head_dim": 64, "mlp": 256}
    }
    for size, m in MODELS.items():
        sizes[size] = {"batch": 4, "length": 2048} | vars(m)
    return {size: {axis: lengths[axis] for axis in axes.split()} for size, lengths in sizes.items()}


_STATES = Operand("batch length hidden")
_SCALE = Operand("hidden", gains)
_KV = Operand("hidden heads head_dim", weights, given="hidden")
_PROJECTIONS = (
    Operand(_KV.axes, _query_weights, given="hidden"),
    _KV,
    _KV,
    Operand("heads head_dim hidden", weights, given="hidden"),
)
_WIDENING = Operand("hidden mlp", weights, given="hidden")
_MLP = (_WIDENING, _WIDENING, Operand("mlp hidden", weights, given="mlp"))
_PAIRS = Operand("residues residues channels", weights, given="residues")

TASKS = (
    Task(
        name="L3/multi_head_attention",
        category="block",
        reference=multi_head_attention,
        inputs=(_STATES, *_PROJECTIONS),
        outputs=(_STATES,),
        sizes=_sizes("batch length hidden heads head_dim"),
        flops=_attention_flops,
        independent="batch",
    ),
    Task(
        name="L3/gated_mlp",
        category="block",
        reference=gated_mlp,
        inputs=(_STATES, *_MLP),
        outputs=(_STATES,),
        sizes=_sizes("batch length hidden mlp"),
        flops=lambda batch, length, hidden, mlp: 6 * batch * length * hidden * mlp,
        independent="batch length",
    ),
    Task(
        name="L3/transformer_block",
        category="block",
        reference=transformer_block,
        inputs=(_STATES, _SCALE, *_PROJECTIONS, _SCALE, *_MLP),
        outputs=(_STATES,),
        sizes=_sizes("batch length hidden heads head_dim mlp"),
        flops=_block_flops,
        independent="batch",
    ),
    Task(
        name="L3/triangle_update",
        category="block",
        reference=triangle_update,
        inputs=(
            _PAIRS,
            Operand("residues residues", lambda key, shape: jax.random.bernoulli(key, 0.9, shape)),
        ),
        outputs=(_PAIRS,),
        sizes={
            "SMALL": {"residues": 64, "channels": 16},
            "MEDIUM": {"residues": 512, "channels": 128},  # AlphaFold's pair representation.
            "LARGE": {"residues": 1024, "channels": 128},
        },
        flops=lambda residues, channels: 2 * residues**3 * channels,
        independent="channels",
    ),
)
