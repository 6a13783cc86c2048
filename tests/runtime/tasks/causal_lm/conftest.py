import pytest

from kiln.settings import Settings
from tests.runtime.chat import chat_model, write_chats


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def chats(llama, tmp_path):
    data = write_chats(tmp_path / "chats.jsonl")
    return Settings(data=data, model=llama, out=tmp_path / "run", lr=0.01, max_steps=6, precision="fp32")
