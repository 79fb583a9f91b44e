"""Vega-Lite templates. The page and the exported figures draw the same templates.

A template reads named datasets, and keeps all that varies between its uses (titles, scales, colours) in its top-level
`encoding`. `Chart.to_spec` fills it in Python, and `drawChart` in assets/charts.js fills it in the page.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import polars as pl

from fairdyn.report.formatting import find_shared_prefix

type Spec = dict[str, Any]
type TemplateName = Literal["trajectory", "intervals", "sizes", "heat_map", "frontier"]

# Okabe and Ito's palette, which is distinguishable under the common kinds of colour blindness.
CATEGORY_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#777777")
DASH_PATTERNS = ((1, 0), (6, 3), (2, 2), (8, 3, 2, 3), (12, 4), (1, 4))
MAX_BANDS = 3  # more overlapping bands than this are unreadable

_SEQUENTIAL_STOPS = np.array([(181, 200, 43), (53, 183, 121), (38, 130, 142), (62, 73, 137), (68, 1, 84)])
_INK, _MUTED_INK = "#1c2430", "#566070"
_COLUMN_WIDTH_POINTS = 238  # 3.3 inches, a column of the usual two-column templates
# The parameter `prefix` is what all models' names start with, such as a Hub organization. Labels omit it.
_SHORT_NAMES = "indexof(datum.label, prefix) == 0 ? slice(datum.label, length(prefix)) : datum.label"
_COMPACT_LABELS = "replace(format(datum.value, '~s'), 'G', 'B')"


def assign_colors(count: int) -> list[str]:
    """Return `count` colours: categorical while the palette lasts, else a sequence from light to dark."""
    if count <= len(CATEGORY_COLORS):
        return list(CATEGORY_COLORS[:count])
    positions = np.linspace(0, len(_SEQUENTIAL_STOPS) - 1, count)
    channels = [np.interp(positions, range(len(_SEQUENTIAL_STOPS)), stops) for stops in _SEQUENTIAL_STOPS.T]
    return ["#" + bytes(round(channel) for channel in color).hex() for color in zip(*channels)]


def build_config(font_size: int) -> Spec:
    """Return the Vega-Lite `config` for a base font size."""
    text = {"labelFontSize": font_size, "titleFontSize": font_size, "titleFontWeight": "normal", "titleColor": _INK}
    lines = {"gridColor": "#eceff3", "domainColor": "#aab2bd", "tickColor": "#aab2bd", "labelColor": _MUTED_INK}
    legend = {"orient": "bottom", "title": None, "columns": 3, "labelLimit": 9 * font_size}
    return {
        "font": "Helvetica, Arial, Liberation Sans, sans-serif",
        "aria": False,  # the container has a description, and a label for each point would slow the page
        "background": "transparent",
        "view": {"stroke": None},
        "axis": text | lines | {"tickCount": 5, "labelLimit": 150, "titlePadding": font_size * 0.7},
        # Without a format, the single tick of a constant metric is rounded to an integer.
        "axisQuantitative": {"format": ",.12~g"},
        "legend": text | legend | {"symbolOpacity": 1, "symbolSize": 5 * font_size, "offset": font_size},
        "text": {"fontSize": font_size, "color": _INK},
    }


def build_x_scale(logarithmic: bool) -> Spec:
    """Return the scale and axis of a step or token count. The logarithmic scale includes zero."""
    scale: Spec = {"zero": False, "nice": False, "padding": 8}
    axis: Spec = {"labelExpr": _COMPACT_LABELS, "tickMinStep": 1, "grid": False, "labelOverlap": True}
    if logarithmic:
        scale |= {"type": "symlog"}
        axis |= {"values": [0, *(10**power for power in range(15))], "tickCount": 16}
    return {"scale": scale, "axis": axis}


def _encode(name: str, data_type: str = "quantitative", **options: object) -> Spec:
    return {"field": name, "type": data_type, **options}


def _build_layer(dataset: str, mark: Spec, condition: str | None = None, /, **encoding: object) -> Spec:
    transform = [{"filter": condition}] if condition else []
    return {"data": {"name": dataset}, "transform": transform, "mark": mark, "encoding": encoding}


def _build_reference_layer(channel: str) -> Spec:
    """Return the dashed line at the unbiased value, along `channel`."""
    encoding = {"x": None, "y": None, "color": {"value": _MUTED_INK}, channel: _encode("value")}
    return _build_layer("reference", {"type": "rule", "strokeDash": [3, 3]}, None, **encoding)


def _build_tooltip(*numeric_fields: str) -> list[Spec]:
    labels = [_encode("run", "nominal", title="curve"), _encode("revision", "nominal")]
    return labels + [_encode(name, format=".4~g") for name in (*numeric_fields, "value", "low", "high")]


_SERIES_COLOR = _encode("series", "nominal", legend={"labelExpr": _SHORT_NAMES})
_VALUE_AXIS = _encode("value", scale={"zero": False, "nice": False, "padding": 14})
_SHAPE = _encode("shape", "nominal", scale=None)
_BY_RUN = _encode("run", "nominal")
_MARKER_LABEL = {"type": "text", "align": "right", "dx": -9, "dy": -10, "fontWeight": "bold"}


def _build_trajectory_template() -> Spec:
    """`points`: series, run, revision, x, value, low, high, band_low, band_high, dash, faint.

    `changes`: series, run, x, value, with one `run` for each change. `markers`: series, x, value, shape, label.
    """
    dash = _encode("dash", "nominal", legend=None, scale={"domain": [*range(len(DASH_PATTERNS))]})
    dash["scale"]["range"] = DASH_PATTERNS
    band = {"y": _encode("band_low"), "y2": {"field": "band_high"}, "detail": _BY_RUN}
    change = {"type": "line", "strokeWidth": 9, "opacity": 0.25, "strokeCap": "round", "strokeJoin": "round"}
    marker = {"type": "point", "size": 110, "strokeWidth": 1.8, "opacity": 1}
    hover = {"type": "circle", "size": 120, "opacity": 0.001}
    layers = [
        _build_reference_layer("y"),
        _build_layer("points", {"type": "area", "opacity": 0.16}, "!datum.faint && isValid(datum.band_low)", **band),
        _build_layer("points", {"type": "line", "strokeWidth": 1, "opacity": 0.35}, "datum.faint", detail=_BY_RUN),
        _build_layer("changes", change, detail=_BY_RUN),
        _build_layer("points", {"type": "line", "strokeWidth": 1.8}, "!datum.faint", detail=_BY_RUN, strokeDash=dash),
        _build_layer("points", {"type": "circle", "size": 18, "opacity": 1}, "datum.dot"),
        _build_layer("markers", marker, shape=_SHAPE, color={"value": _INK}),
        _build_layer("markers", _MARKER_LABEL, "datum.label", text={"field": "label"}, color={"value": _INK}),
        _build_layer("points", hover, tooltip=_build_tooltip()),
    ]
    encoding = {"x": _encode("x", **build_x_scale(False)), "y": _VALUE_AXIS, "color": _SERIES_COLOR}
    return {"encoding": encoding, "layer": layers}


def _build_intervals_template() -> Spec:
    """`points`: series, run, revision, label, value, low, high. One row of the chart for each `label`."""
    offset = {"yOffset": _encode("offset", "ordinal")}
    limits = {"x": _encode("low"), "x2": {"field": "high"}}
    layers = [
        _build_reference_layer("x"),
        _build_layer("points", {"type": "rule", "strokeWidth": 2}, **limits, **offset),
        _build_layer("points", {"type": "circle", "size": 70, "opacity": 1}, tooltip=_build_tooltip(), **offset),
    ]
    rows = _encode("label", "nominal", title=None, sort=None, axis={"ticks": False, "domain": False, "labelPadding": 6})
    rows["axis"]["labelExpr"] = _SHORT_NAMES
    rows["scale"] = {"type": "band", "paddingInner": 0.4, "paddingOuter": 0.2}
    return {"encoding": {"x": _VALUE_AXIS, "y": rows, "color": _SERIES_COLOR}, "layer": layers}


def _build_sizes_template() -> Spec:
    """`points`: series, run, revision, parameters, value, low, high."""
    limits = {"y": _encode("low"), "y2": {"field": "high"}}
    layers = [
        _build_reference_layer("y"),
        _build_layer("points", {"type": "rule", "strokeWidth": 2}, **limits),
        _build_layer("points", {"type": "circle", "size": 70, "opacity": 1}, tooltip=_build_tooltip("parameters")),
    ]
    ticks = [factor * 10**power for power in range(13) for factor in (1, 3)]
    axis = {"labelExpr": _COMPACT_LABELS, "values": ticks, "tickCount": len(ticks), "labelOverlap": True}
    scale = {"type": "log", "nice": False, "padding": 24}
    sizes = _encode("parameters", title="Parameters", scale=scale, axis=axis)
    return {"encoding": {"x": sizes, "y": _VALUE_AXIS, "color": _SERIES_COLOR}, "layer": layers}


def _build_heat_map_template() -> Spec:
    """`points`: run (the group), revision, value, low, high."""
    columns = _encode("revision", "ordinal", title="Checkpoint", sort=None, axis={"labelOverlap": "greedy"})
    columns["axis"] |= {"ticks": False, "labelAngle": 0, "labelSeparation": 12}
    encoding = {
        "x": columns,
        "y": _encode("run", "nominal", title=None, sort=None, axis={"ticks": False, "domain": False}),
        "color": _encode("value", legend={"orient": "top", "gradientLength": 180, "titleLimit": 280}),
    }
    return {"encoding": encoding, "layer": [_build_layer("points", {"type": "rect"}, tooltip=_build_tooltip())]}


def _build_frontier_template() -> Spec:
    """`points`: the fields of `frontier.FrontierRow`."""
    path = {"type": "line", "strokeWidth": 1, "opacity": 0.35}
    limits = {"y": _encode("low"), "y2": {"field": "high"}}
    symbol = {"type": "point", "filled": True, "size": 45, "opacity": 0.8}
    ring = {"type": "point", "size": 170, "strokeWidth": 1.6, "opacity": 1}
    label = _MARKER_LABEL | {"dy": {"expr": "datum.label_offset"}}
    layers = [
        _build_reference_layer("y"),
        _build_layer("points", path, order=_encode("order"), detail=_BY_RUN),
        _build_layer("points", {"type": "rule", "strokeWidth": 1.5}, "datum.ringed", **limits),
        _build_layer("points", ring, "datum.ringed", color={"value": _INK}),
        _build_layer("points", symbol, shape=_SHAPE, tooltip=_build_tooltip("performance")),
        _build_layer("points", label, "datum.label", text={"field": "label"}, color={"value": _INK}),
    ]
    performance = _encode("performance", scale={"zero": False, "padding": 16, "nice": False})
    values = _encode("value", scale={"zero": False, "padding": 24, "nice": False})
    return {"encoding": {"x": performance, "y": values, "color": _SERIES_COLOR}, "layer": layers}


TEMPLATES: dict[TemplateName, Spec] = {
    "trajectory": _build_trajectory_template(),
    "intervals": _build_intervals_template(),
    "sizes": _build_sizes_template(),
    "heat_map": _build_heat_map_template(),
    "frontier": _build_frontier_template(),
}


@dataclass(frozen=True)
class Chart:
    """A template with its data. In a notebook it displays as an SVG image.

    Attributes:
        template: The key in `TEMPLATES`.
        caption: What the chart shows, with its split. It is never drawn into the image.
        data: The `points` dataset.
        encoding: For each channel, the properties that replace the template's.
        colors: The colour of each value of `series`, in legend order.
        neutral: The unbiased value, drawn as a dashed line, or None.
        overlays: Further datasets, by name.
    """

    template: TemplateName
    caption: str
    data: pl.DataFrame
    encoding: Mapping[str, Spec]
    colors: Mapping[str, str]
    neutral: float | None = None
    overlays: Mapping[str, Sequence[Mapping[str, object]]] = field(default_factory=dict)

    def build_datasets(self) -> Spec:
        """Return every dataset that the template reads, as rows."""
        reference = [] if self.neutral is None else [{"value": self.neutral}]
        points = self.data.with_columns(pl.col(pl.Float64).fill_nan(None).round_sig_figs(6)).to_dicts()
        return {"changes": [], "markers": [], "reference": reference, "points": points, **self.overlays}

    def to_spec(self, width: int = _COLUMN_WIDTH_POINTS, font_size: int = 8) -> Spec:
        """Return a complete Vega-Lite specification, `width` points wide with axes and legend."""
        template = TEMPLATES[self.template]
        color: Spec = {"scale": {"domain": list(self.colors), "range": list(self.colors.values())}}
        if len(self.colors) == 1 or self.template == "intervals":
            color["legend"] = None
        overrides = {"color": color, **self.encoding}
        encoding = {channel: base | overrides.get(channel, {}) for channel, base in template["encoding"].items()}
        return template | {
            "$schema": "https://vega.github.io/schema/vega-lite/v6.json",
            "encoding": encoding,
            "params": [{"name": "prefix", "value": find_shared_prefix(self.colors)}],
            "datasets": self.build_datasets(),
            "config": build_config(font_size) | {"background": "white"},
            "width": width,
            "height": 2.4 * font_size * len(self.data) if self.template == "intervals" else round(width * 0.56),
            "autosize": {"type": "fit-x", "contains": "padding"},
        }

    def render(
        self, image_format: Literal["svg", "pdf"], width: int = _COLUMN_WIDTH_POINTS, font_size: int = 8
    ) -> bytes:
        """Return the chart as an image file's content."""
        import vl_convert

        spec = self.to_spec(width, font_size)
        if image_format == "pdf":
            return vl_convert.vegalite_to_pdf(spec, allowed_base_urls=[])
        return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]).encode()

    def _repr_svg_(self) -> str:
        return self.render("svg", width=520, font_size=12).decode()
