import pytest

from tests.llm.training.data.corpora import save_tokenizer


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("chatting"))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """It has no chat template."""
    return save_tokenizer(tmp_path_factory.mktemp("base"), None)
