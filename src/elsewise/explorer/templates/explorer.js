const CASES_A_PAGE = 16;
const state = { case: 0, settings: new Map(), firstListed: 0, listed: [], uploads: [] };
const controls = new Map();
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

const reporting = (action) => (...given) =>
  action(...given).catch((error) => { byId("error").textContent = error.message; });

const question = () => ({
  case: state.case,
  do: Object.fromEntries(state.settings),
  draws: byId("draws").valueAsNumber || null,
});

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
    byId("answer").classList.toggle("stale", Boolean(problem));
  }
  isWaiting = byId("answer").ariaBusy = false;
}

function show(settings, answer) {
  const values = new Map(Object.entries(answer.variables)), arrays = new Map(Object.entries(answer.arrays));
  const changes = [...settings].map(([name, value]) => `${name} been ${written(value)}`);
  byId("question").textContent =
    `Case ${answer.label}${changes.length ? `, had ${changes.join(" and ")}` : ", as it is"}`;
  byId("arrays").replaceChildren(...[...arrays].map(([name, parts]) => drawArray(name, parts, arrays.size > 1)));
  byId("values").replaceChildren(...model.variables.filter(({ name }) => values.has(name)).map((variable) =>
    drawRow(variable, values.get(variable.name), settings.has(variable.name), answer.inferred.includes(variable.name))));
  const notes = [
    ...state.uploads.find(({ id }) => id === state.case)?.warnings ?? [],
    ...answer.inferred.filter((name) => arrays.has(name)).map((name) => `This case has no ${name}, so the model drew one.`),
    ...answer.warnings,
  ];
  byId("warnings").replaceChildren(...notes.map((note) => html("li", {}, note)));
  for (const [name, update] of controls) update(values.get(name));
  markGraph((name) => settings.has(name), (name) => values.has(name) ? values.get(name).changed > 0
    : String(arrays.get(name).factual) !== String(arrays.get(name).counterfactual));
}

function control(variable, position) {
  const { name, labels } = variable, id = `variable-${position}`;
  const set = (value) => { state.settings.set(name, value); refresh(); };
  const undo = html("button", { "aria-label": `Reset ${name}` }, "×");
  let field, slider = "", note = "";
  if (labels) {
    field = html("select", { id }, ...labels.map((label) => html("option", {}, String(label))));
    field.onchange = () => set(labels[field.selectedIndex]);
  } else {
    const [low, high] = variable.slider_range;
    const fine = 10 ** Math.floor(Math.log10((high - low) / 50));
    const step = variable.kind === "count" ? Math.max(1, fine) : fine;
    const [min, max] = [Math.ceil(low / step), Math.floor(high / step)].map((steps) => Number((steps * step).toPrecision(12)));
    field = html("input", { id, type: "number", step: "any" });
    slider = html("input", { type: "range", min, max, step, "aria-label": name });
    field.onchange = () => field.value === "" ? undo.click() : set(slider.value = field.valueAsNumber);
    slider.oninput = () => set(field.value = slider.valueAsNumber);
    if (variable.training_range) note = html("small", {}, `training range ${variable.training_range.map(written).join(" to ")}`);
  }
  if (!variable.settable) {
    for (const input of [field, slider].filter(Boolean)) input.disabled = true;
    note = html("small", {}, "not identified, so it cannot be set");
  }
  undo.onclick = () => { state.settings.delete(name); (slider || field).focus(); refresh(); };
  const row = html("div", { class: "control" }, html("label", { for: id }, name), field, undo, slider, note);
  controls.set(name, ({ counterfactual, outside }) => {
    row.classList.toggle("set", state.settings.has(name));
    row.classList.toggle("outside", outside);
    if (state.settings.has(name)) return;
    if (labels) field.selectedIndex = labels.indexOf(counterfactual);
    else [field.value, slider.value] = [rounded(counterfactual), counterfactual];
  });
  return row;
}

function listCases() {
  const hadFocus = byId("cases").contains(document.activeElement);
  byId("cases").replaceChildren(...[...state.uploads.slice(-4), ...state.listed].map(({ id, label, thumbnail }) => {
    const button = html("button", { title: label, "aria-pressed": id === state.case },
      thumbnail ? html("img", { src: thumbnail, alt: `Case ${label}` }) : label);
    button.onclick = () => choose(id);
    button.tabIndex = id === state.case ? 0 : -1;
    return button;
  }));
  if (hadFocus) byId("cases").querySelector("[aria-pressed=true]")?.focus();
  byId("earlier").disabled = state.firstListed === 0;
  byId("later").disabled = state.firstListed + CASES_A_PAGE >= model.cases;
}

const choose = reporting(async (id) => {
  state.case = id;
  byId("case").value = id < model.cases ? id : "";
  refresh();
  const first = id - id % CASES_A_PAGE;
  if (id < model.cases && (first !== state.firstListed || !state.listed.length)) {
    const listed = await (await request(`/api/cases?start=${first}&count=${CASES_A_PAGE}`)).json();
    if (id !== state.case) return;
    Object.assign(state, { listed, firstListed: first });
  }
  listCases();
});

const goTo = (position) => choose(Math.max(0, Math.min(model.cases - 1, Math.round(position) || 0)));
const reset = () => { state.settings.clear(); refresh(); };

const upload = reporting(async () => {
  const [file] = byId("file").files;
  byId("file").value = "";
  if (file.size > model.most_upload_bytes) {
    throw new Error(`${file.name} is over the limit of ${model.most_upload_bytes / 1e6} MB. Shrink it.`);
  }
  state.uploads.push(await (await request(`/api/uploads?name=${encodeURIComponent(file.name)}`, file)).json());
  choose(state.uploads.at(-1).id);
});

const save = reporting(async (ending) => {
  const href = URL.createObjectURL(await (await request(`/api/export/${ending}`, question())).blob());
  html("a", { href, download: `counterfactual-${state.case}.${ending}` }).click();
  URL.revokeObjectURL(href);
});

function onKey(event) {
  const inStrip = byId("cases").contains(event.target);
  const move = { "[": -1, "]": 1, ...inStrip && { ArrowLeft: -1, ArrowRight: 1 } }[event.key];
  if (event.metaKey || !(move || event.key === "Escape")) return;
  event.preventDefault();
  if (move) goTo(state.case + move);
  else reset();
}

reporting(async () => {
  model = await (await request("/api/model")).json();
  byId("title").textContent = model.title;
  Object.assign(byId("draws"), { value: model.draws, max: model.most_draws, onchange: refresh });
  byId("draws").title = `At most ${model.most_draws}`;
  Object.assign(byId("case"), { max: model.cases - 1, onchange: () => goTo(byId("case").valueAsNumber) });
  byId("earlier").onclick = () => goTo(state.firstListed - CASES_A_PAGE);
  byId("later").onclick = () => goTo(state.firstListed + CASES_A_PAGE);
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
  choose(0);
})();
