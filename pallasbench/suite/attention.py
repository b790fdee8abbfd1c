"""The attention kernels."""

from pallasbench import kernels
from pallasbench.suite._entry import pallas

IMPLEMENTATIONS = (pallas("L3/flash_attention", kernels.flash_attention, kernels.AttentionConfig),)
