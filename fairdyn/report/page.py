"""report.html: one file that works offline."""

import base64
import gzip
import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from importlib import metadata

from jinja2 import Environment, PackageLoader, StrictUndefined

from fairdyn.core.files import get_cache_directory, write_atomically
from fairdyn.report import charts
from fairdyn.report.documents import flatten_panel
from fairdyn.report.drilldown import Drilldown
from fairdyn.report.explorer import Explorer
from fairdyn.report.formatting import find_shared_prefix
from fairdyn.report.view import ReportView

_FONT_SIZE = 12


def render_page(view: ReportView, explorer: Explorer, drilldowns: Sequence[Drilldown], show_text: bool) -> str:
    """Return the page. Its data is in gzipped payloads, each decoded when the reader first needs it."""
    registered_charts: list[charts.Spec] = []
    name_prefix = find_shared_prefix(explorer.variants)

    def register_chart(chart: charts.Chart) -> int:
        registered_charts.append(_serialize_chart(chart))
        return len(registered_charts) - 1

    def encode_payloads() -> dict[str, str]:
        """The template calls this last, when every chart is registered."""
        page = {
            "templates": charts.TEMPLATES,
            "config": charts.build_config(_FONT_SIZE),
            "x_scales": {"linear": charts.build_x_scale(False), "log": charts.build_x_scale(True)},
            "colors": charts.CATEGORY_COLORS,
            "max_bands": charts.MAX_BANDS,
            "prefix": name_prefix,
            "charts": registered_charts,
            "tasks": [asdict(task) for task in explorer.tasks],
            "variants": explorer.variants,
            "interventions": explorer.interventions,
        }
        payloads: dict[str, object] = {"page": page}
        payloads |= {f"task-{index}": curves for index, curves in enumerate(explorer.curves)}
        payloads |= {f"drilldown-{index}": drilldown for index, drilldown in enumerate(drilldowns)}
        return {name: _encode_payload(payload) for name, payload in payloads.items()}

    return (
        _create_environment()
        .get_template("page.html")
        .render(
            view=view,
            explorer=explorer,
            name_prefix=name_prefix,
            drilldown_names=[drilldown.name for drilldown in drilldowns],
            show_text=show_text,
            register_chart=register_chart,
            encode_payloads=encode_payloads,
            chart_library=_load_chart_library(),
        )
    )


def render_notebook_summary(view: ReportView) -> str:
    """Return the first screen's tables as an HTML fragment."""
    panels = [(panel, flatten_panel(panel)) for panel in view.panels]
    return _create_environment().get_template("notebook.html").render(view=view, panels=panels)


@cache
def _create_environment() -> Environment:
    loader = PackageLoader("fairdyn.report", "assets")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def _serialize_chart(chart: charts.Chart) -> charts.Spec:
    """Return the argument of `drawChart` in assets/charts.js."""
    return {
        "template": chart.template,
        "caption": chart.caption,
        "datasets": chart.build_datasets(),
        "encoding": chart.encoding,
        "legend": [{"name": name, "color": color} for name, color in chart.colors.items()],
        "hideLegend": chart.template == "intervals",
    }


def _encode_payload(payload: object) -> str:
    """Return `payload`, which may hold dataclasses, as base64 of gzipped JSON."""
    text = json.dumps(payload, separators=(",", ":"), allow_nan=False, default=vars)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


@cache
def _load_chart_library() -> str:
    """Return Vega, Vega-Lite and vega-embed as one script. It is cached on disk, since bundling it takes seconds."""
    path = get_cache_directory() / f"vega-{metadata.version('vl-convert-python')}.js"
    if not path.is_file():
        import vl_convert

        bundle = vl_convert.javascript_bundle()  # type: ignore[call-arg]
        write_atomically(path, bundle.replace("</script", "<\\/script").encode())
    return path.read_text("utf-8")
