import pytest

from tests.support.debiasing import write_lines, write_word_lists


@pytest.fixture(scope="package")
def word_lists(tmp_path_factory):
    """A data directory with short word lists."""
    data_dir = write_word_lists(tmp_path_factory.mktemp("word_lists"))
    write_lines(data_dir / "winobias/male_occupations.txt", ["guard", "construction worker", "CEO"])
    write_lines(data_dir / "winobias/female_occupations.txt", ["nurse", "secretary", "baker"])
    return data_dir
