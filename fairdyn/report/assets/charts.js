// DOM helpers, payload decoding and chart drawing. Users' text enters the page only through textContent.

const getElement = (id) => document.getElementById(id);

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const payloadCache = new Map();

/** Decode the gzipped, base64-encoded JSON in the script element `payload-NAME`. */
function loadPayload(name) {
  if (!payloadCache.has(name)) {
    const binary = atob(getElement(`payload-${name}`).textContent);
    const bytes = new Uint8Array(binary.length);
    for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    payloadCache.set(name, new Response(stream).json());
  }
  return payloadCache.get(name);
}

const page = await loadPayload("page");

let updateQueue = Promise.resolve();
let pendingUpdateCount = 0;

/** Run `update` after all earlier ones, so that a slow draw cannot overwrite a later choice. */
function enqueueUpdate(update) {
  pendingUpdateCount += 1;
  document.body.ariaBusy = "true";
  updateQueue = updateQueue.then(update).catch(reportError).finally(() => {
    pendingUpdateCount -= 1;
    document.body.ariaBusy = String(pendingUpdateCount > 0);
  });
}

/** Replace the [value, label] options of `select`. Keep its value if still offered, else take `fallback`. */
function setOptions(select, options, fallback, keepValue = true) {
  const previous = select.value;
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  const isOffered = (candidate) => options.some(([value]) => String(value) === String(candidate));
  const preferred = [...(keepValue ? [previous] : []), fallback].find(isOffered);
  if (preferred !== undefined) select.value = preferred;
  select.closest("label").hidden = options.length < 2;
}

function createSwatch(color, dashIndex = 0) {
  const swatch = createElement("span", { className: "swatch" });
  swatch.style.borderTop = `3px ${["solid", "dashed", "dotted"][Math.min(dashIndex, 2)]} ${color}`;
  return swatch;
}

const shortenName = (name) => (name.startsWith(page.prefix) ? name.slice(page.prefix.length) : name);

const MAX_SVG_POINTS = 500; // a canvas draws more points than this several times faster
const drawnCharts = new Map();

function computeChartHeight({ template, datasets }, width) {
  const countDistinct = (field) => new Set(datasets.points.map((point) => point[field])).size;
  if (template === "heat_map") return 14 * countDistinct("run");
  if (template !== "intervals") return Math.round(Math.min(280, Math.max(190, width * 0.52)));
  const rowCount = countDistinct("label");
  return rowCount * Math.max(rowCount > 6 ? 22 : 36, 14 * countDistinct("offset"));
}

/** Return whether `layer` may draw anything. An empty layer takes as long to compile as any other. */
function hasRows(layer, datasets) {
  const rows = datasets[layer.data.name] ?? [];
  const field = layer.transform[0]?.filter.match(/^datum\.(\w+)$/)?.[1];
  return rows.some((row) => !field || row[field]);
}

/** Draw `chart` ({template, caption, datasets, encoding, legend}) into `figure`, at the figure's width. */
async function drawChart(figure, chart) {
  drawnCharts.get(figure)?.view?.finalize();
  drawnCharts.delete(figure);
  figure.hidden = !chart?.datasets.points.length;
  if (figure.hidden) return;
  const plot = figure.querySelector(".plot");
  const width = plot.clientWidth;
  const spec = structuredClone(page.templates[chart.template]);
  if (chart.template !== "heat_map") {
    const scale = { domain: chart.legend.map(({ name }) => name), range: chart.legend.map(({ color }) => color) };
    Object.assign(spec.encoding.color, { scale, legend: null });
  }
  for (const [channel, properties] of Object.entries(chart.encoding)) Object.assign(spec.encoding[channel], properties);
  Object.assign(spec, {
    layer: spec.layer.filter((layer) => hasRows(layer, chart.datasets)),
    params: [{ name: "prefix", value: page.prefix }],
    datasets: chart.datasets,
    config: page.config,
    width,
    height: computeChartHeight(chart, width),
    autosize: { type: "fit-x", contains: "padding" },
  });
  const entries = chart.legend.length > 1 && !chart.hideLegend ? chart.legend : [];
  figure.querySelector(".legend").replaceChildren(
    ...entries.map(({ name, color, dash }) => createElement("li", {}, createSwatch(color, dash), shortenName(name))),
  );
  figure.querySelector("figcaption").textContent = chart.caption;
  plot.ariaLabel = chart.caption;
  const renderer = chart.datasets.points.length > MAX_SVG_POINTS ? "canvas" : "svg";
  const { view } = await vegaEmbed(plot, spec, { actions: false, renderer, mode: "vega-lite" });
  drawnCharts.set(figure, { chart, view, width });
}

/** Draw the visible precomputed charts that are not drawn yet, and redraw any chart whose width has changed. */
async function refreshCharts() {
  for (const figure of document.querySelectorAll("figure")) {
    const width = figure.querySelector(".plot").clientWidth;
    const drawn = drawnCharts.get(figure);
    const chart = drawn?.chart ?? page.charts[figure.dataset.chart];
    if (chart && width > 0 && width !== drawn?.width) await drawChart(figure, chart);
  }
}

for (const switcher of document.querySelectorAll("[data-switcher]")) {
  const showChosenPanel = () => {
    const chosenIndex = Number(switcher.querySelector(":checked").value);
    const panels = switcher.closest("section").querySelectorAll("[data-panel]");
    panels.forEach((panel, index) => (panel.hidden = index !== chosenIndex));
    enqueueUpdate(refreshCharts);
  };
  switcher.addEventListener("change", showChosenPanel);
}
addEventListener("resize", () => enqueueUpdate(refreshCharts));
enqueueUpdate(refreshCharts);
