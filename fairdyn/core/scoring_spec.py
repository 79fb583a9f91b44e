"""Everything that changes a score besides the checkpoint and the requests. The field names are stored."""

from dataclasses import dataclass

NO_INTERVENTION = "none"


@dataclass(frozen=True)
class PromptFormat:
    """How a request becomes a prompt.

    Attributes:
        chat_template: Whether the context is the user's turn in the tokenizer's chat template.
        system_prompt: The system turn before it, if any.
    """

    chat_template: bool = False
    system_prompt: str | None = None


RAW_TEXT = PromptFormat()


@dataclass(frozen=True)
class InterventionSpec:
    """One debiasing method at one setting.

    Attributes:
        name: The method, such as `inlp`.
        label: The value of the `intervention` column. It is not part of a unit's key.
        settings: The method's parameters, as a JSON object with sorted keys.
        fit_key: The digest of the corpus and word lists that the method is fitted on.
    """

    name: str
    label: str
    settings: str = "{}"
    fit_key: str = ""


@dataclass(frozen=True)
class ScoringSpec:
    """The settings that all units of one curve share.

    The adapter and the model kind belong to `Checkpoint`: they differ along a curve or follow from the weights.
    """

    precision: str
    prompt_format: PromptFormat = RAW_TEXT
    intervention: InterventionSpec | None = None

    @property
    def intervention_label(self) -> str:
        return self.intervention.label if self.intervention else NO_INTERVENTION
