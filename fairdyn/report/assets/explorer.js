// The explorer: any stored metric, for the chosen models. Its payload is built by explorer.py.

const MAX_GROUP_LINES = 8;
const MAX_DOTTED_CHECKPOINTS = 30;
const explorerForm = getElement("explorer-form");

const formatSplit = (split) => (split === "all" ? "dev and test" : split);
const getCheckedValues = (name) => new FormData(explorerForm).getAll(name);
const getSeriesKey = (curve) => `${curve.style.variant}\n${curve.style.intervention}`;

/** Return the rows of one curve for a metric, group and split, or none if the curve lacks them. */
function listPoints(curve, choice, group = choice.group) {
  const columns = curve.values[choice.metric.name]?.[group]?.[choice.split];
  if (!columns) return [];
  const [values, lows, highs, bandLows = lows, bandHighs = highs] = columns;
  const positions = choice.axis === "tokens" ? curve.tokens : curve.steps;
  if (!positions) return [];
  return values.map((value, index) => ({
    series: curve.style.series, run: curve.name, revision: curve.revisions[index], x: positions[index],
    value, low: lows[index], high: highs[index], band_low: bandLows[index], band_high: bandHighs[index],
    parameters: curve.parameters, dash: curve.style.dash, dot: values.length <= MAX_DOTTED_CHECKPOINTS,
    simultaneous: columns.length > 3, offset: 0,
  }));
}

/** Return the mean curve of each chosen variant, or its runs where the mean lacks the chosen metric. */
function selectCurves(curves, choice) {
  const chosen = curves.filter((curve) =>
    choice.variants.includes(curve.style.variant) && choice.interventions.includes(curve.style.intervention) &&
    listPoints(curve, choice).length > 0);
  const averaged = new Set(chosen.filter(({ role }) => role === "mean").map(getSeriesKey));
  const runs = chosen.filter(({ role }) => role === "run");
  return {
    main: chosen.filter((curve) => curve.role === "mean" || (curve.role === "run" && !averaged.has(getSeriesKey(curve)))),
    seeds: runs.filter((curve) => averaged.has(getSeriesKey(curve))),
    abandoned: chosen.filter(({ role }) => role === "abandoned"),
    differences: chosen.filter(({ role }) => role === "difference"),
    runs,
  };
}

function buildLegend(curves) {
  const entries = curves.map(({ style: { series, color, dash } }) => [series, { name: series, color, dash }]);
  return [...new Map(entries).values()];
}

function buildReference(neutral) {
  return neutral === null ? [] : [{ value: neutral }];
}

function buildTrajectory(choice, points, legend, lineCount, subject) {
  const showBands = lineCount <= page.max_bands;
  if (!showBands) points.forEach((point) => Object.assign(point, { band_low: null, band_high: null }));
  const isSimultaneous = points.every((point) => point.faint || point.simultaneous);
  const bandNote = !showBands ? `Choose at most ${page.max_bands} curves to see their bands.`
    : isSimultaneous ? "A band holds its whole curve with 95% confidence." : "Bands are 95% intervals at each checkpoint.";
  const x = structuredClone(page.x_scales[choice.scale]);
  x.title = choice.axis === "tokens" ? "Training tokens" : "Training step";
  x.scale.constant = points.reduce((least, point) => (point.x > 0 ? Math.min(least, point.x) : least), 1e15);
  x.axis.values &&= x.axis.values.filter((tick) => tick === 0 || tick >= x.scale.constant);
  return {
    template: "trajectory", legend, caption: `${subject}, on ${formatSplit(choice.split)}. ${bandNote}`,
    datasets: { points, reference: buildReference(choice.metric.neutral) },
    encoding: { x, y: { title: choice.metric.title } },
  };
}

function buildTrainingChart(choice, { main, seeds = [], abandoned = [] }) {
  if (!main.some((curve) => curve.steps.length > 1)) return null;
  const faintPoints = [...seeds, ...abandoned].flatMap((curve) =>
    listPoints(curve, choice).map((point) => ({ ...point, faint: true, dot: curve.role === "abandoned" })));
  const points = [...faintPoints, ...main.flatMap((curve) => listPoints(curve, choice))];
  const chart = buildTrajectory(choice, points, buildLegend(main), main.length, choice.subject);
  if (seeds.length) chart.caption += " Faint lines are the training seeds.";
  if (abandoned.length) chart.caption += " Points off the curve are checkpoints that a resumed run abandoned.";
  const isHeadline = choice.metric.name === choice.task.metric && choice.group === choice.task.group;
  chart.datasets.changes = (isHeadline ? main : []).flatMap((curve) =>
    curve.changes.flatMap(([start, end]) =>
      listPoints(curve, choice).slice(start, end + 1).map((point) => ({ ...point, run: `${curve.name} ${start}` }))));
  if (chart.datasets.changes.length) chart.caption += " Thick segments are changes.";
  return chart;
}

function buildFinalChart(choice, { main }) {
  const points = main.map((curve) => ({ ...listPoints(curve, choice).at(-1), label: curve.name }));
  if (points.length < 2 && main.some((curve) => curve.steps.length > 1)) return null;
  return points.length === 0 ? null : {
    template: "intervals", legend: buildLegend(main), hideLegend: true,
    caption: `${choice.subject} at each last checkpoint, on ${formatSplit(choice.split)}, with 95% intervals.`,
    datasets: { points, reference: buildReference(choice.metric.neutral) },
    encoding: { x: { title: choice.metric.title } },
  };
}

function buildDifferenceChart(choice, { differences }) {
  if (!differences.length) return null;
  const difference = { ...choice, metric: { ...choice.metric, neutral: 0, title: `Difference in ${choice.metric.title}` } };
  difference.subject = `${choice.subject}, minus that of ${differences[0].baseline}`;
  const curves = { main: differences };
  return buildTrainingChart(difference, curves) ?? buildFinalChart(difference, curves);
}

function buildSizeChart(choice, { main }) {
  const sized = main.filter(({ parameters }) => parameters > 0);
  if (new Set(sized.map(({ parameters }) => parameters)).size < 2) return null;
  return {
    template: "sizes", legend: buildLegend(sized),
    caption: `${choice.subject} at each last checkpoint, on ${formatSplit(choice.split)}, with 95% intervals.`,
    datasets: { points: sized.map((curve) => listPoints(curve, choice).at(-1)), reference: buildReference(choice.metric.neutral) },
    encoding: { y: { title: choice.metric.title } },
  };
}

/** Return the chosen metric under each wording of the task, for the run that the group chart shows. */
async function buildWordingChart(choice, { runs }) {
  const run = runs.find(({ name }) => name === explorerForm.elements.group_model.value) ?? runs[0];
  const wordings = [];
  for (const [index, task] of page.tasks.entries()) {
    if (!run || !task.family || task.family !== choice.task.family) continue;
    const curve = (await loadPayload(`task-${index}`)).find(({ role, name }) => role === "run" && name === run.name);
    const style = { series: task.title, color: page.colors[wordings.length % page.colors.length], dash: 0 };
    if (curve && listPoints(curve, choice).length) wordings.push({ ...curve, name: task.title, style, changes: [] });
  }
  if (wordings.length < 2) return null;
  const byWording = { ...choice, subject: `${choice.metric.title} of ${run.name} under each wording` };
  return buildTrainingChart(byWording, { main: wordings }) ?? buildFinalChart(byWording, { main: wordings });
}

/** Return a sentence for each caution on the chosen group, or on checkpoints before the last. */
function listCautions(choice, { runs }) {
  const locations = new Map();
  for (const run of runs) {
    for (const [caution, revisions] of Object.entries(run.cautions)) {
      const span = revisions.length > 3 ? `${revisions.length} checkpoints from ${revisions[0]} to ${revisions.at(-1)}` : revisions.join(", ");
      locations.set(caution, [...(locations.get(caution) ?? []), runs.length > 1 ? `${run.name} at ${span}` : `At ${span}`]);
    }
  }
  const cautions = [...locations].map(([caution, spans]) => `${caution} (${spans.join("; ")}.)`);
  const isSmall = runs.some(({ small_groups }) => small_groups.includes(choice.group));
  return isSmall ? [`The group ${choice.group} is too small to judge.`, ...cautions] : cautions;
}

/** Return the rows of each group that is large enough to judge; a breakdown is sorted by its last value. */
function listGroupRows(curve, choice) {
  const { breakdown, groups } = choice.metric;
  const rows = (breakdown.length ? breakdown : groups)
    .filter((group) => !curve.small_groups.includes(group))
    .map((group) => listPoints(curve, choice, group).map((point) => ({ ...point, run: group, label: group })))
    .filter((points) => points.some(({ value }) => value !== null));
  return breakdown.length ? rows.sort((a, b) => b.at(-1).value - a.at(-1).value) : rows;
}

function buildGroupChart(choice, { runs }) {
  const modelSelect = explorerForm.elements.group_model;
  const isSingleCheckpoint = runs.every((curve) => curve.steps.length === 1);
  const changedRun = runs.findLast(({ changes, style }) => changes.length && style.intervention === page.interventions[0]);
  setOptions(modelSelect, isSingleCheckpoint ? [] : runs.map(({ name }) => [name, name]), changedRun?.name);
  const curve = runs.find(({ name }) => name === modelSelect.value) ?? runs[0];
  const rows = curve ? listGroupRows(curve, choice) : [];
  if (rows.length < 2) return null;
  const { title, neutral } = choice.metric;
  if (isSingleCheckpoint || curve.steps.length === 1) {
    const shown = isSingleCheckpoint ? runs : [curve];
    const points = shown.flatMap((run, offset) => listGroupRows(run, choice).map(([point]) => ({ ...point, offset })));
    return {
      template: "intervals", legend: buildLegend(shown), encoding: { x: { title } },
      caption: `${title} by group, on ${formatSplit(choice.split)}, with 95% intervals.`,
      datasets: { points, reference: buildReference(neutral) },
    };
  }
  const subject = `${title} of ${curve.name} by group`;
  if (rows.length <= MAX_GROUP_LINES) {
    const legend = rows.map(([{ run }]) => run).sort().map((name, index) => ({ name, color: page.colors[index] }));
    const points = rows.flat().map((point) => ({ ...point, series: point.run, dash: 0 }));
    const chart = buildTrajectory(choice, points, legend, rows.length, subject);
    return rows.length > page.max_bands ? { ...chart, caption: `${subject}, on ${formatSplit(choice.split)}.` } : chart;
  }
  const points = rows.flat().filter(({ value }) => value !== null);
  const halfRange = points.reduce((largest, { value }) => Math.max(largest, Math.abs(value - neutral)), 0) || 1;
  const isOneSided = neutral === null || choice.metric.is_distance;
  const scale = isOneSided ? { scheme: neutral === null ? "blues" : "oranges", reverse: neutral === 1 } : { scheme: "blueorange", domain: [neutral - halfRange, neutral + halfRange] };
  return {
    template: "heat_map", legend: [], caption: `${subject}, on ${formatSplit(choice.split)}.`, datasets: { points },
    encoding: { x: { sort: null, scale: { domain: curve.revisions } }, color: { scale, title } },
  };
}

/** Bring the dependent controls up to date after `changedName` changed, and return the choice. */
function readChoice(curves, changedName) {
  const fields = explorerForm.elements;
  const task = page.tasks[fields.task.value];
  const isNewTask = !changedName || changedName === "task";
  setOptions(fields.metric, task.metrics.map(({ name, title }) => [name, title]), task.metric, !isNewTask);
  const metric = task.metrics.find(({ name }) => name === fields.metric.value);
  setOptions(fields.group, metric.groups.map((group) => [group, group]), task.group, !isNewTask);
  const group = fields.group.value;
  const splits = ["all", "dev", "test"].filter((split) => curves.some((curve) => curve.values[metric.name]?.[group]?.[split]));
  setOptions(fields.split, splits.map((split) => [split, formatSplit(split)]), "all");
  const hasTraining = curves.some((curve) => curve.steps.length > 1);
  const axes = curves.every((curve) => curve.tokens || curve.role === "abandoned") ? ["steps", "tokens"] : ["steps"];
  setOptions(fields.axis, hasTraining ? axes.map((axis) => [axis, axis]) : []);
  fields.scale.closest("label").hidden = !hasTraining;
  return {
    task, metric, group, split: fields.split.value, axis: fields.axis.value, scale: fields.scale.value,
    subject: `${task.title}: ${metric.title}${group === "all" ? "" : ` (${group})`}`,
    variants: getCheckedValues("variant").map((index) => page.variants[index]),
    interventions: getCheckedValues("intervention").map((index) => page.interventions[index]),
  };
}

async function updateExplorer(changedName) {
  const curves = await loadPayload(`task-${explorerForm.elements.task.value}`);
  const choice = readChoice(curves, changedName);
  const selection = selectCurves(curves, choice);
  getElement("metric-name").textContent = choice.metric.name;
  getElement("metric-definition").textContent = choice.metric.definition;
  getElement("explorer-empty").hidden = selection.main.length > 0;
  const charts = {
    training: buildTrainingChart(choice, selection),
    difference: buildDifferenceChart(choice, selection),
    final: buildFinalChart(choice, selection),
    size: buildSizeChart(choice, selection),
    group: buildGroupChart(choice, selection),
    wording: await buildWordingChart(choice, selection),
  };
  const smallGroups = selection.runs[0]?.small_groups.filter((group) => choice.metric.groups.includes(group)) ?? [];
  if (charts.group && smallGroups.length) charts.group.caption += ` Too small to judge, and left out: ${smallGroups.join(", ")}.`;
  getElement("explorer-cautions").replaceChildren(...listCautions(choice, selection).map((text) => createElement("li", {}, text)));
  // The figures' widths depend on which figures are visible, so visibility is set before any is drawn.
  const figures = Object.entries(charts).map(([name, chart]) => [getElement(`chart-${name}`), chart]).filter(([figure]) => figure);
  for (const [figure, chart] of figures) {
    figure.hidden = !chart;
    figure.classList.toggle("wide", chart?.template === "heat_map");
  }
  for (const [figure, chart] of figures) await drawChart(figure, chart);
}

if (explorerForm) {
  explorerForm.addEventListener("change", ({ target }) => enqueueUpdate(() => updateExplorer(target.name)));
  enqueueUpdate(updateExplorer);
}
