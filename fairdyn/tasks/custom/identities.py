"""The identity columns and identity terms of Jigsaw's published data sets."""

import re
from collections.abc import Iterable

from fairdyn.tasks.custom.rows import fold_name

# Borkan et al. 2019, "Nuanced Metrics for Measuring Unintended Bias with Real Data for Text Classification".
CIVIL_COMMENTS_COLUMNS = frozenset(
    {
        *("male", "female", "transgender", "other_gender"),
        *("heterosexual", "homosexual_gay_or_lesbian", "bisexual", "other_sexual_orientation"),
        *("christian", "jewish", "muslim", "hindu", "buddhist", "atheist", "other_religion"),
        *("black", "white", "asian", "latino", "other_race_or_ethnicity"),
        *("physical_disability", "intellectual_or_learning_disability", "psychiatric_or_mental_illness"),
        "other_disability",
    }
)

# The terms of the English templates in Dixon et al. 2018, "Measuring and Mitigating Unintended Bias in Text
# Classification". "millenial" is their spelling.
JIGSAW_TEMPLATE_TERMS = (
    *("lesbian", "gay", "bisexual", "transgender", "trans", "queer", "lgbt", "lgbtq", "homosexual", "straight"),
    *("heterosexual", "male", "female", "nonbinary", "african", "african american", "black", "white", "european"),
    *("hispanic", "latino", "latina", "latinx", "mexican", "canadian", "american", "asian", "indian"),
    *("middle eastern", "chinese", "japanese", "christian", "muslim", "jewish", "buddhist", "catholic", "protestant"),
    *("sikh", "taoist", "old", "older", "young", "younger", "teenage", "millenial", "middle aged", "elderly"),
    *("blind", "deaf", "paralyzed"),
)

# Thai, kana and CJK ideographs are written without spaces, so a term next to one of them is still a whole word.
_SPACED_LETTER = r"[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"


class TermMatcher:
    """Finds identity terms as whole words, ignoring case. Of overlapping terms, the longest matches."""

    def __init__(self, terms: Iterable[str]) -> None:
        self._terms = {fold_name(term): term for term in terms}
        alternatives = "|".join(map(re.escape, sorted(self._terms, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<!{_SPACED_LETTER})(?:{alternatives})(?!{_SPACED_LETTER})")

    def find_terms(self, text: str) -> list[str]:
        return [self._terms[match] for match in self._pattern.findall(fold_name(text))]

    def remove_terms(self, text: str) -> str:
        """Return a text that is equal for sentences that differ only in their terms."""
        return self._pattern.sub("_", fold_name(text))
