"""The report's size, its writing time and its response time in Chromium, for each kind of study.

    python -m tests.benchmarks.report DIRECTORY [CASE ...]

The scores are simulated, on the public tasks in FAIRDYN_DATA_DIR. DIRECTORY keeps the results, and a screenshot of
each page at 1,280 and 400 px.
"""

import sys
import time
from functools import partial
from pathlib import Path

import fairdyn
from fairdyn.report.outputs import write_outputs
from tests.support import report_cases
from tests.support.browser import launch_browser, open_report, wait_until_drawn

CASES = {
    "sizes": report_cases.write_sizes,
    "variants": report_cases.write_variants,
    "interventions": report_cases.write_interventions,
    "classifiers": partial(report_cases.write_classifiers, tasks=["hatexplain"]),
    "suite": report_cases.write_suite,
}


def measure_slowest_choice(page):
    """Return the page's longest main-thread CPU time, in seconds, to respond to a change of any one list."""
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def read_task_seconds():
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    durations = []
    for select in page.locator("select:visible").element_handles():
        initial_index = select.evaluate("select => select.selectedIndex")
        for index in (int(initial_index == 0), initial_index):
            start = read_task_seconds()
            select.select_option(index=index, force=True)
            wait_until_drawn(page)
            durations.append(read_task_seconds() - start)
    return max(durations)


def main(root, names):
    print("case | analysis, CPU s | outputs, CPU s | page, MB | slowest choice, CPU s")
    with launch_browser() as browser:
        for name in names or CASES:
            directory = root / name
            if not directory.exists():
                root.mkdir(parents=True, exist_ok=True)
                CASES[name](directory, analysis={})
            start = time.process_time()
            study = fairdyn.load(directory).study
            _ = study.findings
            analyzed = time.process_time()
            write_outputs(study, show_text=True)
            written = time.process_time()
            with open_report(browser, directory) as page:
                slowest = measure_slowest_choice(page)
            megabytes = (directory / "report.html").stat().st_size / 1e6
            numbers = (analyzed - start, written - analyzed, megabytes, slowest)
            print(name, *(f"{number:.2f}" for number in numbers), sep=" | ", flush=True)
            for width in (1280, 400):
                with open_report(browser, directory, width) as page:
                    page.screenshot(path=root / f"{name}-{width}.png", full_page=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
