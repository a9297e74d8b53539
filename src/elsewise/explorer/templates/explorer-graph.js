const LINE_HEIGHT = 17, NODE_HEIGHT = 30, NAME_COLUMNS = 14, SMALLEST_FIT = 0.8;

// A name is never cut. An East Asian character takes two columns.
function wrapped(name) {
  const lines = [{ text: "", columns: 0 }];
  for (const letter of name) {
    const columns = letter.codePointAt(0) >= 0x2e80 ? 2 : 1;
    if (lines.at(-1).columns + columns > NAME_COLUMNS) lines.push({ text: "", columns: 0 });
    lines.at(-1).text += letter;
    lines.at(-1).columns += columns;
  }
  return lines;
}

// Gives a function that marks the variables that are set, and those that changed.
function drawGraph(model) {
  const extra = LINE_HEIGHT * (Math.max(...model.variables.map(({ name }) => wrapped(name).length)) - 1);
  const boxes = new Map(model.variables.map(({ name, position }) => {
    const lines = wrapped(name), height = NODE_HEIGHT + LINE_HEIGHT * (lines.length - 1);
    const width = 22 + 7.8 * Math.max(...lines.map(({ columns }) => columns));
    return [name, { x: 140 * position[0], y: -(80 + extra) * position[1], lines, width, height }];
  }));
  const between = (from, to, mustBend) => route(boxes.get(from), boxes.get(to), [...boxes.values()], mustBend);
  const edges = model.edges.map((edge) => {
    const isTwoWay = model.edges.some((own) => own.cause === edge.effect && own.effect === edge.cause);
    return { ends: [edge.effect], node: arrow(between(edge.cause, edge.effect, isTwoWay), edge.probability) };
  });
  for (const ends of model.confounded) {
    const points = between(...ends, true), node = arrow(points, null);
    node.classList.add("hidden-cause");
    node.append(svg("title", {}, "a hidden cause"), arrowhead(points.toReversed(), 1));
    edges.push({ ends, node });
  }
  const nodes = [...boxes].map(([name, { x, y, lines, width, height }]) => [name, svg("g", {},
    svg("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: 8 }),
    svg("text", {}, ...lines.map(({ text }, line) =>
      svg("tspan", { x, y: y + LINE_HEIGHT * (line - (lines.length - 1) / 2) }, text))),
  )]);
  byId("graph").replaceChildren(...edges.map(({ node }) => node), ...nodes.map(([, node]) => node));
  makeZoomable(byId("graph"));
  return (isSet, hasChanged) => {
    for (const [name, node] of nodes) {
      node.setAttribute("class", isSet(name) ? "set" : hasChanged(name) ? "changed" : "");
    }
    for (const { ends, node } of edges) node.classList.toggle("cut", ends.some(isSet));
  };
}

// A graph that is too large to read in its panel takes the page's width, and scrolls.
function makeZoomable(graph) {
  const { x, y, width, height } = graph.getBBox(), canvas = byId("canvas");
  graph.setAttribute("viewBox", `${x - 6} ${y - 6} ${width + 12} ${height + 12}`);
  const fit = () => canvas.clientWidth / (width + 12);
  document.body.classList.toggle("large-graph", fit() < SMALLEST_FIT);
  let scale = 1;
  const zoom = (factor) => { graph.style.width = `${(scale *= factor) * (width + 12)}px`; };
  zoom(Math.max(SMALLEST_FIT, Math.min(1.15, fit())));
  canvas.scrollLeft = (canvas.scrollWidth - canvas.clientWidth) / 2;
  byId("larger").onclick = () => zoom(1.25);
  byId("smaller").onclick = () => zoom(0.8);
}

// The straightest curve between two boxes that misses all others, as points.
function route(from, to, boxes, mustBend) {
  const covers = (box, [x, y]) =>
    Math.abs(x - box.x) < box.width / 2 + 3 && Math.abs(y - box.y) < (box.height ?? NODE_HEIGHT) / 2 + 3;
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

function arrowhead(points, opacity) {
  const [[lastX, lastY], [x, y]] = points.slice(-2);
  const turn = Math.atan2(y - lastY, x - lastX) * 180 / Math.PI;
  return svg("polygon", { points: "1,0 -8,4 -8,-4", transform: `translate(${x} ${y}) rotate(${turn})`, opacity });
}

function arrow(points, probability) {
  const opacity = 0.25 + 0.75 * (probability ?? 1);
  const [x, y] = points[Math.floor(0.42 * points.length)];
  return svg("g", { class: "edge" },
    svg("path", { d: `M${points.join("L")}`, opacity }),
    arrowhead(points, opacity),
    probability === null ? "" : svg("text", { x, y }, probability.toFixed(2)),
  );
}
