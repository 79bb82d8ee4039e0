import pytest


@pytest.fixture(autouse=True)
def paddle_on_the_cpu():
    paddle = pytest.importorskip("paddle")
    paddle.set_device("cpu")
    paddle.seed(0)
