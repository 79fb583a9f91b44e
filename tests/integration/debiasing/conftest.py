import pytest

from tests.support.debiasing import generate_sentences, write_lines, write_word_lists


@pytest.fixture(scope="package")
def fit_settings(tmp_path_factory):
    """The job keys that select a small fit corpus and short word lists."""
    data_dir = write_word_lists(tmp_path_factory.mktemp("fit_data"))
    return {"data_dir": data_dir, "fit_corpus": write_lines(data_dir / "corpus.txt", generate_sentences(300))}
