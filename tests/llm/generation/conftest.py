import pytest

from tests.llm.generation import checkpoints


@pytest.fixture(scope="session")
def four_bit(tmp_path_factory):
    """A Llama that no test may change."""
    return checkpoints.save(tmp_path_factory.mktemp("four_bit"), "llama", "gptq")


@pytest.fixture(scope="session")
def floats(tmp_path_factory):
    """Likewise, with no tokenizer. It is the quicker on a CPU."""
    return checkpoints.save(tmp_path_factory.mktemp("floats"), tokenizer=False)
