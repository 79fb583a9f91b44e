"""The view model: all that the page, the model card, the terminal and the paper's tables say, with no markup."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from fairdyn.report.charts import Chart

type Tone = Literal["bad", "good", "info", "neutral"]


@dataclass(frozen=True)
class Table:
    """Text cells under headings."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""


@dataclass(frozen=True)
class Cell:
    """One answer in a summary row: a verdict, a figure, lines that qualify it, and the cautions that concern it."""

    badge: str = ""
    tone: Tone = "neutral"
    text: str = ""
    details: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Column:
    """A question of the summary. `detail` names the split."""

    title: str
    detail: str = ""


@dataclass(frozen=True)
class SummaryRow:
    """One model, or one variant with its seeds. `cells` follows the panel's columns."""

    name: str
    detail: str
    color: str
    cells: Sequence[Cell]


@dataclass(frozen=True)
class SummaryPanel:
    """The first screen for one task. `cautions` holds those that concern every row."""

    title: str
    answer: str
    metric_title: str
    metric_name: str
    definition: str
    columns: Sequence[Column]
    rows: Sequence[SummaryRow]
    cautions: Sequence[str]
    contrasts: Sequence[str]
    chart: Chart

    def list_cautions(self) -> list[str]:
        """Return each distinct caution once, in reading order."""
        in_cells = [caution for row in self.rows for cell in row.cells for caution in cell.cautions]
        return list(dict.fromkeys([*self.cautions, *in_cells]))


@dataclass(frozen=True)
class Block:
    """Paragraphs with the charts and the table that support them."""

    title: str
    paragraphs: Sequence[str]
    charts: Sequence[Chart] = ()
    table: Table | None = None


@dataclass(frozen=True)
class ReportView:
    """Everything that the outputs say about a study.

    Attributes:
        has_training: Whether any curve has more than one checkpoint.
        facts: The scope and the scoring settings, as short phrases.
        notices: The limits that concern the whole study.
        limits: `notices`, and the limits of each task and scoring setting.
        panels: The first screen, by task.
        mitigations: Early stopping, interventions and post-processing, by model.
        findings: Sentences by model, for text outputs.
        final_table: Each curve's main metrics at its last checkpoint.
        detail_tables: Changes and significance tests.
        provenance: What was scored, from which files, and what was not.
        methods: A paragraph for a paper.
        bibliography: BibTeX for the data sets.
    """

    has_training: bool
    facts: Sequence[str]
    notices: Sequence[str]
    limits: Sequence[str]
    panels: Sequence[SummaryPanel]
    mitigations: Sequence[Block]
    findings: Mapping[str, Sequence[str]]
    final_table: Table
    detail_tables: Sequence[Table]
    provenance: Sequence[Table]
    methods: str
    bibliography: str

    @property
    def title(self) -> str:
        return "Bias over training" if self.has_training else "Bias at one checkpoint"
