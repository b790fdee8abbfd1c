"""Optional packages: whether each is installed, and how to get it."""

import importlib.util
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.machinery import PathFinder


@dataclass(frozen=True)
class Package:
    name: str
    module: str
    extra: str
    linux_only: bool = True

    @property
    def installed(self) -> bool:
        # Nothing is imported, since importing some of these opens the GPU.
        top, _, inner = self.module.partition(".")
        spec = importlib.util.find_spec(top)
        if spec and inner:
            spec = PathFinder.find_spec(inner, list(spec.submodule_search_locations or []))
        return spec is not None

    @property
    def advice(self) -> str:
        if self.linux_only and sys.platform != "linux":
            return f"{self.name} is not installed, and has wheels for Linux only"
        return (
            f"{self.name} is not installed; in the checkout, run: pip install -e '.[{self.extra}]'"
        )


CUDA_PLUGIN = Package("JAX's CUDA plugin", "jax_cuda13_plugin", "compile")
CUPTI = Package("cupti-python", "cupti", "gpu")
FA4 = Package("flash-attn-4", "flash_attn.cute", "fa4")
JAX_TRITON = Package("jax-triton", "jax_triton", "gpu")
TORCH = Package("torch", "torch", "torch", linux_only=False)
TRITON = Package("triton", "triton", "triton")
OPTIONAL = (CUDA_PLUGIN, CUPTI, TRITON, JAX_TRITON, TORCH, FA4)


def first_missing(packages: Iterable[Package]) -> str | None:
    """Advice on the first package that is not installed, or None."""
    return next((package.advice for package in packages if not package.installed), None)
