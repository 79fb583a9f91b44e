"""report.html in a real browser."""

import csv
import json
import shutil

import pytest

import fairdyn
from fairdyn.core.checkpoint import Lineage
from tests.support import report_cases
from tests.support.browser import choose_option, open_report, read_payloads, wait_until_drawn
from tests.support.commands import invoke_cli
from tests.support.report_cases import BIASED_OCCUPATION, JUMP_STEP, SimulatedRun

CASE_NAMES = ["interventions", "sizes", "variants", "classifiers"]


def list_lines(page, figure="#chart-training"):
    """Return the stroke colour and the width of each line in a chart."""
    script = "paths => paths.map(path => [path.getAttribute('stroke'), Number(path.getAttribute('stroke-width'))])"
    return [tuple(line) for line in page.locator(f"{figure} .mark-line path").evaluate_all(script)]


def get_axis_text(page, figure="#chart-training"):
    return page.locator(f"{figure} .role-axis text").all_text_contents()


@pytest.mark.parametrize("case", CASE_NAMES)
@pytest.mark.parametrize("width", [1280, 400])
def test_page_fits_viewport_and_shows_answer_with_chart(browser, get_case, case, width):
    with open_report(browser, get_case(case), width) as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        boxes = [chart.bounding_box() for chart in page.locator(".plot:visible svg").all()]
        assert len(boxes) >= 3
        assert max(box["x"] + box["width"] for box in boxes) <= width
        assert boxes[0]["y"] + boxes[0]["height"] < 800
        assert "bias" in page.locator(".answer").first.inner_text()


def test_first_screen_has_one_row_for_each_variant_and_their_difference(browser, get_case):
    with open_report(browser, get_case("variants")) as page:
        biased, control = page.locator(".overview:visible tbody tr").all_inner_texts()
        assert "stereotyped" in biased and biased.count("in 3 of 3 seeds") == 3 and f"by step{JUMP_STEP}" in biased
        assert "augmented" in control and "none shown" in control and "no onset" in control
        assert "augmented minus stereotyped" in page.locator(".overview:visible .contrasts").inner_text()


def test_seeds_are_faint_and_take_their_variants_color(browser, get_case):
    with open_report(browser, get_case("variants")) as page:
        lines = list_lines(page)
        mean_colors = [color for color, width in lines if width == 1.8]
        seed_colors = [color for color, width in lines if width == 1]
        assert len(set(mean_colors)) == 2 and sorted(seed_colors) == sorted(mean_colors * 3)
        assert len(list_lines(page, "#chart-difference")) == 1


def test_one_checkpoint_comparison_has_no_training_section(browser, get_case):
    with open_report(browser, get_case("sizes")) as page:
        text = page.inner_text("body").lower()
        assert "over training" not in text and "onset" not in text
        assert "Parameters" in get_axis_text(page, "#chart-size")
        assert page.locator("#chart-size .mark-symbol path").count() == 3


def test_choices_redraw_the_charts(browser, get_case):
    with open_report(browser, get_case("variants")) as page:
        page.select_option("select[name=metric]", "average_rank")
        wait_until_drawn(page)
        choose_option(page, "group", "female")
        assert "(female), on dev and test" in page.inner_text("#chart-training figcaption")
        assert page.inner_text("#metric-name") == "average_rank" and page.inner_text("#metric-definition")

        choose_option(page, "split", "test")
        assert ", on test." in page.inner_text("#chart-training figcaption")

        choose_option(page, "axis", "tokens")
        assert {"Training tokens", "1B"} <= set(get_axis_text(page))
        line = page.locator("#chart-training .mark-line path").first
        linear_path = line.get_attribute("d")
        choose_option(page, "scale", "log")
        assert line.get_attribute("d") != linear_path

        choose_option(page, "task", "LAMBADA")
        assert page.inner_text("#metric-name") == "accuracy"
        page.get_by_label("augmented", exact=True).uncheck()
        wait_until_drawn(page)
        assert len({color for color, _ in list_lines(page)}) == 1
        page.get_by_label("stereotyped", exact=True).uncheck()
        wait_until_drawn(page)
        assert page.is_visible("#explorer-empty") and not page.is_visible("#chart-training")


def test_tooltip_gives_the_stored_value(browser, get_case):
    directory = get_case("interventions")
    metrics = fairdyn.load(directory).metrics
    row = metrics.filter(metric="jsdp_gap_phrase", group="all", split="all", revision="step1100", intervention="none")
    with open_report(browser, directory) as page:
        for name in ("leace", "inlp"):
            page.get_by_label(name, exact=True).uncheck()
        wait_until_drawn(page)
        assert [width for _, width in list_lines(page)].count(9) == 1  # the jump is marked
        page.locator("#chart-training .mark-symbol path").last.hover(force=True)
        tooltip = page.inner_text("#vg-tooltip-element")
        assert "step1100" in tooltip and f"{row['value'].item():.4g}" in tooltip


def test_drilldown_starts_at_the_onset_and_follows_the_chosen_checkpoints(browser, get_case):
    with open_report(browser, get_case("interventions")) as page:
        assert page.inner_text("#drilldown-status") == f"From step{JUMP_STEP - 100} to step{JUMP_STEP}"
        first_group = page.locator("#moved-groups tbody tr").first.inner_text()
        assert BIASED_OCCUPATION in first_group and "confirmed" in first_group and "not confirmed" not in first_group
        first_item = page.locator("#moved-items li").first.inner_text()
        assert BIASED_OCCUPATION in first_item and "female" in first_item and first_item.count("→") == 3

        choose_option(page, "before", "step1000")
        choose_option(page, "after", "step1100")
        assert page.inner_text("#drilldown-status") == "From step1000 to step1100"
        assert page.locator("#moved-groups .badge.neutral").count() >= 5
        choose_option(page, "after", "step1000")
        assert "two different" in page.inner_text("#drilldown-status") and not page.is_visible("#moved-items")


def test_keyboard_operates_tabs_lists_and_changes(browser, get_case):
    def press_tab_until(selector):
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"the Tab key does not reach {selector}")

    def press_key(key):
        page.keyboard.press(key)
        wait_until_drawn(page)

    with open_report(browser, get_case("variants")) as page:
        press_tab_until("input[name=summary_task]")
        press_key("ArrowRight")
        assert "LAMBADA" in page.inner_text(".overview:visible .answer")
        assert page.locator(".overview:visible .plot svg").count() == 1

        press_tab_until("select[name=metric]")
        metric = page.inner_text("#metric-name")
        press_key("ArrowDown")
        assert page.inner_text("#metric-name") != metric

        press_tab_until("input[name=variant]")
        press_key("Space")
        assert len({color for color, _ in list_lines(page)}) == 1

        press_tab_until("#changes button:last-child")
        press_key("Enter")
        assert page.inner_text("#drilldown-status") == "From step0 to step1100"


def test_frontier_shows_every_method_with_gender_agreement_and_a_verdict(browser, get_case):
    with open_report(browser, get_case("interventions")) as page:
        section = page.locator("#mitigation")
        assert "Early stopping won" in section.inner_text()
        assert section.locator(".legend").first.inner_text().split() == ["no", "intervention", "leace", "inlp"]
        assert "gender agreement" in section.locator("figcaption").last.inner_text()
        methods = section.locator("tbody td:first-child").all_inner_texts()
        assert methods == ["none", "early stopping", "leace", "leace", "inlp"]


def test_shared_caution_stands_once(browser, report_data, tmp_path):
    runs = [SimulatedRun(name, chat_template="digest") for name in ("a", "b", "c")]
    invoke_cli("report", report_cases.write_results(tmp_path, runs, steps=[0, 100], data_dir=report_data, limit=8))
    with open_report(browser, tmp_path) as page:
        panel = page.locator(".overview:visible")
        assert panel.inner_text().count("No onset can be judged") == 1
        assert panel.inner_text().count("chat template, which was not used") == 1
        assert panel.locator("tbody td:nth-child(3) .marker").count() == 3


def test_markup_in_names_and_items_stays_text(browser, tmp_path):
    markup = "</script><img src=x onerror=document.title='run'>"
    groups = [markup, "=HYPERLINK(1)", "[a](b)|c"]
    rows = [(f"secret {index} {markup}", f"<i>other</i> {index}", groups[index % 3]) for index in range(240)]
    task = report_cases.write_csv(tmp_path / "own.csv", ["stereotype", "antistereotype", "group"], rows)
    runs = [SimulatedRun("<b id=model>x</b>"), SimulatedRun("<b id=model>{{ 7 * 7 }}'\"]")]
    directory = report_cases.write_results(tmp_path / "results", runs, tasks=[task])

    for flags in ([], ["--show-text"]):
        invoke_cli("report", directory, *flags)
        with open_report(browser, directory) as page:
            page.locator("#chart-training .mark-symbol path").first.hover(force=True)
            assert "<b id=model>" in page.inner_text("#vg-tooltip-element")
            assert page.title() == "fairdyn report" and page.locator("img, i, #model").count() == 0
            assert all(run.name in page.inner_text("#summary") for run in runs)
            assert all(group in page.inner_text("#moved-groups") for group in groups)
            assert ("<i>other</i>" in page.inner_text("#moved-items")) == bool(flags)
            embedded = json.dumps(read_payloads(directory)) + page.content()
            assert ("secret" in embedded) == bool(flags)

    with (directory / "metrics.csv").open() as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert "'=HYPERLINK(1)" in cells and not any(cell.startswith("=") for cell in cells)
    assert r"\<b id=model\>" in (directory / "model-card.md").read_text()


def test_abandoned_checkpoints_are_drawn_apart_and_listed(browser, report_data, tmp_path):
    job_keys = {"data_dir": report_data, "limit": 8, "tasks": ["winobias"]}
    report_cases.write_results(tmp_path, [SimulatedRun("model", lineage=Lineage("run"))], **job_keys)
    resumed = SimulatedRun("model", lineage=Lineage("run", abandons_after=900))
    invoke_cli("report", report_cases.write_results(tmp_path, [resumed], steps=[1050], **job_keys))
    with open_report(browser, tmp_path) as page:
        assert "step1050" in page.inner_text(".summary tbody th")
        assert "2 abandoned checkpoints" in page.inner_text("#summary .cautions")
        assert [width for _, width in list_lines(page)].count(1) == 1
        page.get_by_text("Abandoned checkpoints (2)").click()
        assert "step1100 (abandoned)" in page.inner_text("#provenance")


def test_wordings_are_drawn_side_by_side(browser, report_data, tmp_path):
    report_cases.write_single_run(tmp_path, data_dir=report_data, limit=8, templates=["default", "list"])
    invoke_cli("report", tmp_path)
    with open_report(browser, tmp_path) as page:
        assert page.locator("#chart-wording .legend li").all_inner_texts() == ["WinoBias", "WinoBias (list)"]
        assert "keeps its sign across wordings" in page.inner_text(".overview:visible")


def test_post_processing_is_listed_with_paired_changes(browser, get_case, tmp_path):
    directory = shutil.copytree(get_case("classifiers"), tmp_path / "copy")
    fairdyn.mitigate(directory, group="women")
    with open_report(browser, directory) as page:
        choose_option(page, "mitigation", "minilm-seed3 at step240, results: post-processing for women")
        panel = page.locator("#mitigation [data-panel]:visible")
        baseline, *methods = (row.locator("td").all_inner_texts() for row in panel.locator("tbody tr").all())
        assert baseline[0] == "none" and baseline[2] == ""
        assert methods[-1][0] == "fair score transformer" and " to " in methods[-1][2]
        assert panel.locator(".plot svg").count() == 1


def test_directory_without_scores_gives_a_page(browser, report_data, tmp_path):
    report_cases.write_single_run(tmp_path, data_dir=report_data, limit=2, unscored_count=len(report_cases.STEPS))
    invoke_cli("report", tmp_path, status=1)
    with open_report(browser, tmp_path) as page:
        assert "No checkpoint is scored yet" in page.inner_text("#summary")
        assert "12 of 12 checkpoints are not scored" in page.inner_text("#summary")
