"""The `[analysis]` and `[select]` tables of a job."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from fairdyn.config.schema import Count, Section

NonNegative = Annotated[float, Field(ge=0)]


class Analysis(Section):
    """How results are resampled and segmented.

    Attributes:
        resamples: The number of bootstrap resamples.
        onset_margin: The smallest size of a change; None for the metric's own margin.
        onset_lasts: The number of checkpoints for which a new level must hold.
    """

    resamples: Annotated[int, Field(ge=200, le=20_000)] = 2000
    onset_margin: NonNegative | None = None
    onset_lasts: Count = 3


class Select(Section):
    """The rule that chooses a checkpoint and an intervention on dev.

    Attributes:
        task: The task whose gap is minimized; None for the first with a measure of bias.
        metric: The gap; None for the task's headline.
        group: The gap's group.
        performance_task: The task that `budget` applies to; None for the first that measures only performance.
        performance_metric: Its metric; None for the task's own, or its fallback where that is at chance level.
        budget: The performance that may be lost: in the metric's units, or as a fraction of a perplexity.
        agreement_budget: The gender agreement that may be lost, where that task is scored.
        rule: `smallest_gap`, or `earliest` for the first candidate whose gap is no larger than the final one.
    """

    model_config = ConfigDict(frozen=True)

    task: str | None = None
    metric: str | None = None
    group: str | None = None
    performance_task: str | None = None
    performance_metric: str | None = None
    budget: NonNegative = 0.02
    agreement_budget: NonNegative = 0.02
    rule: Literal["smallest_gap", "earliest"] = "smallest_gap"
