import os

import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Torch's tests share the GPU.
jax = pytest.importorskip("jax", reason="needs JAX: make test-frameworks")
jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(autouse=True)
def same_device_as_torch(device):
    if (device == "cuda") != (jax.default_backend() == "gpu"):
        pytest.skip("only one of JAX and torch sees the GPU")
