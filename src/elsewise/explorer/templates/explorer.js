const state = { case: 0, settings: new Map(), touched: null };
let model, markGraph, isWaiting = false, isWanted = false;

async function request(path, body) {
  const isFile = body instanceof File;
  const response = await fetch(path, body && {
    method: "POST",
    body: isFile ? body : JSON.stringify(body),
    headers: isFile ? {} : { "Content-Type": "application/json" },
  }).catch(() => { throw new Error("The explorer's server has stopped. Start it again."); });
  if (response.ok) return response;
  throw new Error((await response.json().catch(() => ({}))).error ?? response.statusText);
}

function reporting(action) {
  return (...given) => action(...given).catch((error) => { byId("error").textContent = error.message; });
}

const question = () => ({
  case: state.case,
  do: Object.fromEntries(state.settings),
  draws: byId("draws").valueAsNumber || null,
  slice: byId("slice").valueAsNumber,
});

// The address holds the question, so that a reload or another tab shows the same.
const remember = (asked) => history.replaceState(null, "", `#${encodeURIComponent(JSON.stringify(asked))}`);

function recall() {
  let asked = {};
  try {
    asked = JSON.parse(decodeURIComponent(location.hash.slice(1))) ?? {};
  } catch {
    // Any other address opens the first case.
  }
  state.settings = new Map(Object.entries(asked.do ?? {}));
  byId("draws").value = asked.draws ?? model.draws;
  byId("slice").value = asked.slice ?? 0.5;
  choose(asked.case ?? 0);
}

// One request at a time. Whatever is asked meanwhile is dropped, except for the latest.
async function refresh() {
  isWanted = true;
  if (isWaiting) return;
  isWaiting = true;
  byId("answer").ariaBusy = true;
  while (isWanted) {
    isWanted = false;
    const asked = question();
    let problem = "";
    try {
      const answer = await (await request("/api/counterfactual", asked)).json();
      if (asked.case === state.case) show(new Map(Object.entries(asked.do)), answer);
    } catch (error) {
      problem = error.message;
    }
    byId("error").textContent = problem;
    if (problem) showBesideControl(problem);
    if (!isWanted) remember(asked);
    byId("answer").classList.toggle("stale", Boolean(problem));
  }
  isWaiting = byId("answer").ariaBusy = false;
}

function show(settings, answer) {
  const values = new Map(Object.entries(answer.variables)), arrays = new Map(Object.entries(answer.arrays));
  const changes = [...settings].map(([name, value]) => value === null ? `${name} not been set` : `${name} been ${value}`);
  const byExperiment = (name) => answer.set_by_experiment.includes(name) && name !== model.condition;
  const status = (name) => settings.has(name) ? (settings.get(name) === null ? "" : "set") : byExperiment(name) ? "set by an experiment" : "";
  const hasChanged = (name) => values.has(name) ? values.get(name).changed > 0
    : String(arrays.get(name).factual) !== String(arrays.get(name).counterfactual);
  byId("question").textContent =
    `Case ${answer.label}${changes.length ? `, had ${changes.join(" and ")}` : ", as it is"}`;
  byId("arrays").replaceChildren(...[...arrays].map(([name, parts]) => drawArray(name, parts, arrays.size > 1)));
  const rank = ({ name }) => settings.has(name) ? 0 : hasChanged(name) ? 1 : 2;
  const scalars = model.variables.filter(({ name }) => values.has(name)).sort((a, b) => rank(a) - rank(b));
  byId("values").replaceChildren(...scalars.map((variable) => {
    const { name } = variable;
    return drawRow(variable, values.get(name), status(name), settings.get(name), answer.inferred.includes(name));
  }));
  const drawn = answer.inferred.filter((name) => arrays.has(name)).map((name) => `This case has no ${name}, so the model drew one.`);
  byId("warnings").replaceChildren(...[...drawn, ...answer.warnings].map((note) => html("li", {}, note)));
  for (const [name, own] of controls) own.show(values.get(name), byExperiment(name));
  const count = answer.warnings.length;
  showBesideControl(count ? `${count > 1 ? `${count} warnings go` : "A warning goes"} with this answer.` : "");
  markGraph((name) => Boolean(status(name)), hasChanged);
}

const reset = () => { state.settings.clear(); refresh(); };

const save = reporting(async (ending) => {
  const href = URL.createObjectURL(await (await request(`/api/export/${ending}`, question())).blob());
  html("a", { href, download: `counterfactual-${state.case}.${ending}` }).click();
  URL.revokeObjectURL(href);
});

function onKey(event) {
  const inStrip = byId("cases").contains(event.target);
  const move = { "[": -1, "]": 1, ...inStrip && { ArrowLeft: -1, ArrowRight: 1 } }[event.key];
  if (event.metaKey || event.target === byId("search") || !(move || event.key === "Escape")) return;
  event.preventDefault();
  if (move) step(move);
  else reset();
}

reporting(async () => {
  model = await (await request("/api/model")).json();
  byId("title").textContent = model.title;
  Object.assign(byId("draws"), { max: model.most_draws, onchange: refresh });
  byId("draws").title = `At most ${model.most_draws}`;
  Object.assign(byId("case"), { max: model.cases - 1, onchange: goToTyped });
  byId("search").onchange = find;
  byId("slice").oninput = refresh;
  byId("slicing").hidden = !model.variables.some(({ kind }) => kind === "volume");
  byId("earlier").onclick = () => list(listing.first - CASES_A_PAGE);
  byId("later").onclick = () => list(listing.first + CASES_A_PAGE);
  byId("reset").onclick = reset;
  byId("upload").hidden = !model.takes_uploads;
  byId("export-png").hidden = !model.has_picture;
  byId("upload").title = `PNG, JPEG or TIFF, up to ${model.most_upload_bytes / 1e6} MB`;
  byId("upload").onclick = () => byId("file").click();
  byId("file").onchange = upload;
  for (const ending of ["png", "csv", "npz"]) byId(`export-${ending}`).onclick = () => save(ending);
  byId("controls").append(...model.variables.filter((own) => own.labels || own.slider_range).map(control));
  markGraph = drawGraph(model);
  document.onkeydown = onKey;
  window.onhashchange = recall;
  recall();
})();
