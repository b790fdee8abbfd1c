"""The streaming kernels."""

import functools

from pallasbench.kernels._tiles import TileConfig
from pallasbench.kernels.broadcasting import outer_product, rope
from pallasbench.kernels.elementwise import (
    ElementwiseConfig,
    add,
    clamp,
    exp,
    gelu,
    log,
    multiply,
    relu,
    rsqrt,
    sigmoid,
    sigmoid_bce,
    silu,
    tanh,
)
from pallasbench.kernels.indexing import embedding_lookup, nucleotide_onehot, one_hot
from pallasbench.kernels.pwm import PwmConfig, pwm_scan
from pallasbench.kernels.triangle import TriangleConfig, triangle_update
from pallasbench.suite._entry import pallas

_ELEMENTWISE = (relu, gelu, silu, sigmoid, tanh, exp, log, rsqrt, clamp, add, multiply)

IMPLEMENTATIONS = (
    *(pallas(f"L1/{kernel.__name__}", kernel, ElementwiseConfig) for kernel in _ELEMENTWISE),
    pallas("L2/sigmoid_bce", sigmoid_bce, ElementwiseConfig),
    pallas("L1/outer_product", outer_product, TileConfig),
    pallas("L1/rope", rope, TileConfig),
    pallas("L1/embedding_lookup", embedding_lookup, TileConfig),
    pallas("L1/one_hot", functools.partial(one_hot, classes=1024), TileConfig),
    pallas("L1/nucleotide_onehot", nucleotide_onehot, TileConfig),
    pallas("L2/pwm_scan", pwm_scan, PwmConfig),
    pallas("L3/triangle_update", triangle_update, TriangleConfig),
)
