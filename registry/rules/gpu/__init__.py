"""The rules for GPUs. `GPU_RULES`, in `space.py`, gives their order."""

from registry.rules.gpu.auto_bind import auto_bind

__all__ = ["auto_bind"]
