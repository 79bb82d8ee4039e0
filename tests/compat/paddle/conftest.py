import pytest

paddle = pytest.importorskip("paddle", reason="needs Paddle: make test-frameworks")


@pytest.fixture(autouse=True)
def paddle_on_the_cpu():
    paddle.set_device("cpu")
    paddle.seed(0)
