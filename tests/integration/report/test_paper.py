"""Figures, tables and methods for a paper."""

import shutil
from xml.etree import ElementTree

import polars as pl
import pytest

import fairdyn
from fairdyn.report.charts import Chart
from tests.support.commands import invoke_cli
from tests.support.report_cases import JUMP_STEP


@pytest.fixture
def copy_case(get_case, tmp_path):
    return lambda name: shutil.copytree(get_case(name), tmp_path / name)


def list_texts(svg):
    return list(ElementTree.fromstring(svg).itertext())


def test_paper_writes_default_figures_tables_methods_and_bibliography(copy_case):
    directory = copy_case("variants")
    invoke_cli("report", directory, "--paper")
    figures = {path.stem: path for path in (directory / "figures").glob("*.pdf")}
    assert set(figures) == {"gap", "performance", "difference", "groups", "frontier", "runs"}
    assert figures["gap"].read_bytes().startswith(b"%PDF")
    assert "augmented minus stereotyped" in (directory / "paper/tables.md").read_text()
    assert r"jsdp\_gap\_phrase" in (directory / "paper/tables.tex").read_text()
    methods = (directory / "paper/methods.md").read_text()
    for setting in ("3 training seeds", "fp32, raw text", "3 option-order seeds", "400 bootstrap", "within 0.06"):
        assert setting in methods
    bibliography = (directory / "paper/references.bib").read_text()
    assert "Zhao" in bibliography and "Paperno" in bibliography


def test_named_figure_has_column_width_labelled_axes_and_its_data(copy_case):
    directory = copy_case("interventions")
    invoke_cli("report", directory, "--figure", "gap", "--figures", "svg")
    assert {path.name for path in (directory / "figures").iterdir()} == {"gap.svg", "gap.csv", "gap.md"}
    svg = (directory / "figures/gap.svg").read_text()
    assert float(ElementTree.fromstring(svg).get("width")) == 238
    title = fairdyn.load(directory).chart("gap").encoding["y"]["title"]
    assert {"Training step", title, "onset", "stop"} <= set(list_texts(svg))
    assert "fp32" not in svg and "fp32" in (directory / "figures/gap.md").read_text()
    metrics = pl.read_csv(directory / "metrics.csv", infer_schema_length=None)
    expected = metrics.filter(metric="jsdp_gap_phrase", group="all", split="all", intervention="none")
    assert pl.read_csv(directory / "figures/gap.csv")["value"].to_list() == expected["value"].to_list()


def test_study_set_redraws_the_published_figures(copy_case):
    directory = copy_case("interventions")
    invoke_cli("report", directory, "--figure", "study", "--figures", "svg", "--log-steps")
    texts = {path.stem: list_texts(path.read_text()) for path in (directory / "figures").glob("*.svg")}
    assert set(texts) == {"study-rank", "study-jsdp", "study-stop", "study-assumption"}
    for name in ("study-rank", "study-jsdp"):
        assert {"male", "female", "not specified", "100", "1k"} <= set(texts[name])
    assert "final" in texts["study-stop"] and "leace" not in texts["study-stop"]
    assert any(text.startswith("stop: step") and int(text[10:]) < JUMP_STEP for text in texts["study-stop"])


def test_gender_assumption_is_drawn_by_size(get_case):
    chart = fairdyn.load(get_case("sizes")).chart("study-assumption")
    assert chart.data["parameters"].to_list() == [70_000_000, 160_000_000, 410_000_000]
    assert "Parameters" in list_texts(chart._repr_svg_())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--figure", "gaps"], "figure must be one of gap, performance"),
        (["--figure", "difference"], "cannot give the figure difference for winobias; they give gap,"),
        (["--figure", "gap", "--task", "bbq"], "task must be one of winobias, lambada, got 'bbq'"),
        (["--figure", "gap", "--model", "other"], "model must be one of"),
        (["--task", "winobias"], "add --figure NAME or --paper"),
    ],
)
def test_unavailable_figure_is_an_input_error(copy_case, arguments, message):
    assert message in invoke_cli("report", copy_case("sizes"), *arguments, status=2)


def build_trajectory(values, **options):
    points = pl.DataFrame({"x": [0, 100], "value": values}).with_columns(series=pl.lit("a"), run=pl.lit("a"), dash=0)
    return Chart("trajectory", "", points, {}, {"a": "#000000"}, **options)


@pytest.mark.parametrize(("value", "label"), [(0.5, "0.5"), (0.0376, "0.0376"), (1234.5, "1,234.5")])
def test_axis_of_constant_metric_shows_its_value(value, label):
    assert label in list_texts(build_trajectory([value, value]).render("svg"))


def test_dashed_line_marks_the_neutral_value():
    svg = ElementTree.fromstring(build_trajectory([0.0, 1.0], neutral=0.5).render("svg"))
    (line,) = svg.iterfind(".//*[@stroke-dasharray='3,3']")
    assert float(line.get("transform").strip(")").split(",")[1]) == pytest.approx(133 / 2)
