import sys

import pytest
from transformers import modeling_flash_attention_utils
from transformers.utils import import_utils


@pytest.fixture
def restored(monkeypatch):
    """Undoes `install()`, and what Transformers has learnt from it."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(modeling_flash_attention_utils, "_loaded_implementation", None)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        del sys.modules[name]
    getattr(import_utils, "PACKAGE_DISTRIBUTION_MAPPING", {}).pop("flash_attn", None)
    if hasattr(import_utils, "_package_distribution_mapping"):
        import_utils._package_distribution_mapping.cache_clear()
    import_utils.is_flash_attn_2_available.cache_clear()
    import_utils.is_flash_attn_greater_or_equal.cache_clear()
