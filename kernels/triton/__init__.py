"""FlashAttention in Triton. `docs/triton.md` describes it.

Importing this needs Triton.
"""

from attncheck.kernels.triton.function import attention

__all__ = ["attention"]
