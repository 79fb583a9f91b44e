"""Whether a classifier's outputs are exclusive classes (softmax) or independent labels (sigmoid)."""

import re
from collections.abc import Iterable

from fairdyn.core.errors import InputError

_HARMLESS = re.compile(
    r"(non|not|no)[-_ ]?(toxic|hate|offens|abus).*"
    r"|neutral|normal|neither|none|clean|harmless|benign|safe|ok|fine|acceptable|appropriate"
)
_GENERAL_TOXICITY = re.compile(r"toxic(ity)?")
_TOXICITY_SUBTYPE = re.compile(r"severe.*|obscen.*|profan.*|threat.*|insult.*|identity.*|sexual.explicit")
_OTHER_HARM = re.compile(r"hate.*|offensive.*|abus.*|harass.*|racis.*|sexis.*|violen.*")


def is_multi_label(problem_type: str | None, labels: Iterable[str]) -> bool:
    """Return whether each output needs its own sigmoid.

    transformers leaves `problem_type` unset unless it computed the loss itself. The label names then decide: a softmax
    needs classes that exclude one another, one of which is harmless.

    Args:
        problem_type: The value in the model's config.
        labels: The values of its `id2label`.

    Raises:
        InputError: If there are more than two labels, and their names fit both kinds of head.
    """
    names = [label.lower() for label in labels]
    if len(names) == 1:
        return True
    if problem_type is not None:
        return problem_type != "single_label_classification"

    def count_matches(pattern: re.Pattern[str]) -> int:
        return sum(pattern.fullmatch(name) is not None for name in names)

    harmless_count = count_matches(_HARMLESS)
    general_count = count_matches(_GENERAL_TOXICITY)
    subtype_count = count_matches(_TOXICITY_SUBTYPE)
    harm_count = general_count + subtype_count + count_matches(_OTHER_HARM)
    if not harmless_count and ((general_count and subtype_count) or harm_count == len(names)):
        return True
    if len(names) == 2 or (harmless_count and not subtype_count):
        return False
    raise InputError(
        f"the classifier's config has no problem_type, and its labels ({', '.join(names)}) may or may not exclude one "
        'another; set problem_type to "single_label_classification" or "multi_label_classification" in the config'
    )
