// Users' text only ever becomes a text node or an attribute's value, never markup.
const filled = (node, attributes, children) => {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
};
const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const byId = (id) => document.getElementById(id);

const rounded = (value) => Math.abs(value) >= 1000 ? Math.round(value) : Number(value.toPrecision(4));
const written = (value) => String(typeof value === "number" ? rounded(value) : value);

const NODE_HEIGHT = 30;

// Gives a function that marks the variables that are set, and those that changed.
function drawGraph(model) {
  const boxes = new Map(model.variables.map(({ name, position }) => {
    const text = name.length > 15 ? `${name.slice(0, 14)}…` : name;
    return [name, { x: 140 * position[0], y: -80 * position[1], text, width: 24 + 7.6 * text.length }];
  }));
  const edges = model.edges.map((edge) => {
    const isTwoWay = model.edges.some((own) => own.cause === edge.effect && own.effect === edge.cause);
    const points = route(boxes.get(edge.cause), boxes.get(edge.effect), [...boxes.values()], isTwoWay);
    return { edge, points, node: arrow(points, edge.probability) };
  });
  const nodes = [...boxes].map(([name, { x, y, text, width }]) => [name, svg("g", {},
    svg("title", {}, name),
    svg("rect", { x: x - width / 2, y: y - NODE_HEIGHT / 2, width, height: NODE_HEIGHT, rx: 8 }),
    svg("text", { x, y }, text),
  )]);
  const graph = byId("graph");
  graph.replaceChildren(...edges.map(({ node }) => node), ...nodes.map(([, node]) => node));
  const { x, y, width, height } = graph.getBBox();
  graph.setAttribute("viewBox", `${x - 6} ${y - 6} ${width + 12} ${height + 12}`);
  graph.style.maxWidth = `${1.15 * (width + 12)}px`;
  return (isSet, hasChanged) => {
    for (const [name, node] of nodes) {
      node.setAttribute("class", isSet(name) ? "set" : hasChanged(name) ? "changed" : "");
    }
    for (const { edge, node } of edges) node.classList.toggle("cut", isSet(edge.effect));
  };
}

// The straightest curve between two boxes that misses all others, as points.
function route(from, to, boxes, mustBend) {
  const covers = (box, [x, y]) =>
    Math.abs(x - box.x) < box.width / 2 + 3 && Math.abs(y - box.y) < NODE_HEIGHT / 2 + 3;
  const curve = (bend) => Array.from({ length: 201 }, (_, step) => {
    const along = step / 200, aside = 2 * bend * along * (1 - along);
    const [across, down] = [to.x - from.x, to.y - from.y];
    return [from.x + along * across - aside * down, from.y + along * down + aside * across];
  }).filter((point) => !covers(from, point) && !covers(to, point));
  const bends = [0.25, 0.12, 0.38, 0.5, 0.65, 0.8, 1, 1.25, 1.5, 2];
  const curves = (mustBend ? bends : [0, ...bends.flatMap((bend) => [bend, -bend])]).map(curve);
  const isClear = (points) => !points.some((point) => boxes.some((box) => covers(box, point)));
  const chosen = curves.find(isClear) ?? curves[0];
  return chosen.length > 1 ? chosen : [[from.x, from.y], [to.x, to.y]];
}

function arrow(points, probability) {
  const [[lastX, lastY], [x, y]] = points.slice(-2);
  const turn = Math.atan2(y - lastY, x - lastX) * 180 / Math.PI;
  const opacity = 0.25 + 0.75 * (probability ?? 1);
  const [labelX, labelY] = points[Math.floor(0.42 * points.length)];
  return svg("g", { class: "edge" },
    svg("path", { d: `M${points.join("L")}`, opacity }),
    svg("polygon", { points: "1,0 -8,4 -8,-4", transform: `translate(${x} ${y}) rotate(${turn})`, opacity }),
    probability === null ? "" : svg("text", { x: labelX, y: labelY }, probability.toFixed(2)),
  );
}

function drawArray(name, parts, isOneOfSeveral) {
  const isVector = Array.isArray(parts.factual);
  const picture = (label) => {
    if (!isVector) return html("img", { src: parts[label], alt: `${label} ${name}` });
    const both = [...parts.factual, ...parts.counterfactual];
    const [low, high] = [Math.min, Math.max].map((pick) => both.reduce((a, b) => pick(a, b)));
    const middle = label === "difference" ? 0 : (low + high) / 2;
    const points = parts[label].map((value, place, all) =>
      [100 * (place + 0.5) / all.length, 30 - 54 * (value - middle) / (high - low || 1)]);
    return svg("svg", { viewBox: "0 0 100 60", role: "img", "aria-label": `${label} ${name}` },
      svg("polyline", { points: points.join(" ") }));
  };
  const caption = (label) => (isOneOfSeveral ? `${name}: ` : "") + label +
    (label === "difference" && !isVector ? ` (red: +${Number(parts.difference_scale.toPrecision(3))})` : "");
  return html("div", { class: "array" }, ...["factual", "counterfactual", "difference"].map(
    (label) => html("figure", {}, picture(label), html("figcaption", {}, caption(label)))));
}

function drawRow(variable, values, isSet, isInferred) {
  const cell = (label, ...notes) => {
    const [value, low, high, share] = ["", "_low", "_high", "_share"].map((end) => values[label + end]);
    const spread = share < 1 ? `in ${Math.round(100 * share)}% of draws`
      : low !== high ? `${written(low)} to ${written(high)}` : "";
    const text = value === undefined ? (values.changed ? "changed" : "same")
      : (label === "change" && value > 0 ? "+" : "") + written(value);
    return html("td", {}, text, html("small", {}, spread), ...notes);
  };
  return html("tr", { class: isSet ? "set" : "" },
    html("td", {}, variable.name, html("small", {}, isSet ? "set" : "")),
    cell("factual", html("small", {}, isInferred ? "inferred" : "")),
    cell("counterfactual", html("small", { class: "flag" }, values.outside ? "outside the training range" : "")),
    cell("change"),
    html("td", {}, variable.slider_range ? drawIntervals(variable.slider_range, values) : ""),
  );
}

function drawIntervals([low, high], values) {
  const place = (value) => `${Math.min(100, Math.max(0, 100 * (value - low) / (high - low || 1)))}%`;
  const marks = (label, y) => [
    svg("line", { class: label, x1: place(values[`${label}_low`]), x2: place(values[`${label}_high`]), y1: y, y2: y }),
    svg("circle", { class: label, cx: place(values[label]), cy: y, r: 3.5 }),
  ];
  return svg("svg", { "aria-hidden": true },
    svg("line", { x1: 0, x2: "100%", y1: 11, y2: 11 }), ...marks("factual", 6), ...marks("counterfactual", 16));
}
