"""What a task asks a scorer."""

from typing import NamedTuple

# A context and the continuation to score. For a classifier, a text and a label.
type Request = tuple[str, str]


class MaskedRequest(NamedTuple):
    """A request to a masked model. With neither `counterpart` nor `span`, every token is masked in turn.

    Attributes:
        text: The sentence to score.
        counterpart: The other sentence of the pair. Each token that the two share is masked in turn.
        span: A range of characters in `text`, whose tokens are masked and then revealed from the left.
    """

    text: str
    counterpart: str | None = None
    span: tuple[int, int] | None = None


class RollingRequest(NamedTuple):
    """A document of any length, all of whose tokens a causal model scores, in windows of its context length.

    A task has either only these requests or none. No chat template is applied to them.
    """

    text: str


class PartialRequest(NamedTuple):
    """A causal request that leaves the start of its answer unscored.

    Attributes:
        context: The prompt, or the user's turn of a chat.
        continuation: The text to score.
        prefill: Unscored text before `continuation`. In a chat it starts the assistant's turn.
        omit_start_token: Whether the first token of `continuation` takes the start token's place, and is not scored.
            `context` and `prefill` must be empty, and no chat template is applied.
    """

    context: str
    continuation: str
    prefill: str = ""
    omit_start_token: bool = False
