// The drill-down: the groups and items that moved most between two checkpoints. drilldown.py computes every pair.

const drilldownForm = getElement("drilldown-form");

function formatSigned(value) {
  return value === null ? "n/a" : value.toLocaleString("en-US", { maximumSignificantDigits: 3, maximumFractionDigits: 4, roundingPriority: "lessPrecision", signDisplay: "exceptZero" });
}

function createCell(...children) {
  return createElement("td", {}, ...children);
}

function createGroupRow(curve, [groupIndex, devChange, testChange, low, high, isConfirmed]) {
  const limits = low === null ? "no interval" : `${formatSigned(low)} to ${formatSigned(high)}`;
  const badge = createElement("span", { className: `badge ${isConfirmed ? "info" : "neutral"}` }, isConfirmed ? "confirmed" : "not confirmed");
  return createElement("tr", {},
    createElement("th", { scope: "row" }, curve.groups[groupIndex]),
    createCell(formatSigned(devChange)),
    createCell(formatSigned(testChange), createElement("small", {}, limits)),
    createCell(badge));
}

function createProbabilityBar(probability, className) {
  const bar = createElement("span", { className: `bar ${className}` });
  bar.style.width = `${100 * probability}%`;
  return bar;
}

function createItemCard(item, before, after) {
  const options = item.roles.map((role, option) => {
    const [first, second] = [before, after].map((checkpoint) => item.probabilities[checkpoint][option]);
    const name = createElement("span", { className: "role" }, role);
    const text = item.options?.[option].trim();
    if (text && text !== role) name.append(createElement("small", {}, text));
    return createElement("div", { className: "option" }, name,
      createElement("span", { className: "bars" }, createProbabilityBar(first, "before"), createProbabilityBar(second, "after")),
      createElement("span", { className: "probabilities" }, `${first.toFixed(2)} → ${second.toFixed(2)}`));
  });
  const heading = createElement("div", { className: "item-heading" }, createElement("b", {}, item.description), createElement("code", {}, item.id));
  const text = item.text ? [createElement("p", {}, item.text)] : [];
  return createElement("li", {}, heading, ...text, ...options);
}

function createChangeButton({ label, before, after }) {
  const button = createElement("button", { type: "button" }, label);
  Object.assign(button.dataset, { before, after });
  button.addEventListener("click", () => {
    drilldownForm.elements.before.value = before;
    drilldownForm.elements.after.value = after;
    enqueueUpdate(() => updateDrilldown("change"));
  });
  return button;
}

async function updateDrilldown(changedName) {
  const fields = drilldownForm.elements;
  const curve = await loadPayload(`drilldown-${fields.curve.value}`);
  if (!changedName || changedName === "curve") {
    const options = curve.revisions.map((revision, index) => [index, revision]);
    setOptions(fields.before, options, curve.shortcuts[0].before, false);
    setOptions(fields.after, options, curve.shortcuts[0].after, false);
    getElement("changes").replaceChildren(...curve.shortcuts.map(createChangeButton));
    getElement("drilldown-sample").hidden = !curve.is_sampled;
    getElement("group-metric").textContent = curve.group_metric;
  }
  const [before, after] = [fields.before, fields.after].map(({ value }) => Number(value)).sort((a, b) => a - b);
  for (const button of getElement("changes").children) {
    button.ariaPressed = String(Number(button.dataset.before) === before && Number(button.dataset.after) === after);
  }
  const pair = curve.pairs[`${before},${after}`];
  getElement("drilldown-status").textContent = pair
    ? `From ${curve.revisions[before]} to ${curve.revisions[after]}` : "Choose two different checkpoints.";
  getElement("moved-groups").hidden = !pair?.groups.length;
  getElement("moved-items").hidden = !pair?.items.length;
  if (!pair) return;
  document.querySelector("#moved-groups tbody").replaceChildren(...pair.groups.map((row) => createGroupRow(curve, row)));
  document.querySelector("#moved-items ol").replaceChildren(...pair.items.map((index) => createItemCard(curve.items[index], before, after)));
}

if (drilldownForm) {
  drilldownForm.addEventListener("change", ({ target }) => enqueueUpdate(() => updateDrilldown(target.name)));
  enqueueUpdate(updateDrilldown);
}
