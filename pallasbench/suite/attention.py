"""The attention kernels."""

from pallasbench.kernels.attention import AttentionConfig, flash_attention
from pallasbench.kernels.qk_softmax import QkSoftmaxConfig, qk_softmax
from pallasbench.suite._entry import pallas

IMPLEMENTATIONS = (
    pallas("L2/qk_softmax", qk_softmax, QkSoftmaxConfig),
    pallas("L3/flash_attention", flash_attention, AttentionConfig),
)
