import pytest

from tests.runtime.inference.runs import text_run


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    return text_run(tmp_path_factory.mktemp("classifier"), "text-classification")


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    return text_run(tmp_path_factory.mktemp("language-model"), "causal-lm")
