"""warpwave in Hugging Face Transformers.

`register()`, then `attn_implementation="warpwave"` or a 4-bit checkpoint; and for training, `patch(model)`.
"""

from warpwave.compat.transformers._patching.api import Patched, patch
from warpwave.compat.transformers._registry import register
from warpwave.compat.transformers._watch import Watch, watch

__all__ = ["Patched", "Watch", "patch", "register", "watch"]
