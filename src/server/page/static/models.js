// The models that are served, the rest of the library, and downloads from the hub.
import { call, request } from "./api.js";
import { action, bar, byId, confirmed, element, line, show } from "./dom.js";
import { count, joined, size } from "./format.js";

const SOURCES = { hub: "from the hub", folder: "in a library folder", "lm-studio": "LM Studio's", ollama: "Ollama's" };
const FITS = {
  gpu: ["span.badge.good", "fits the GPU"],
  memory: ["span.badge.good", "fits in memory"],
  no: ["span.badge.bad", "too large"],
};
const form = byId("pull");
let status = null, library = [], quants = null;
let libraryKey = null; // what was served when the library was last read

function tell(text, isProblem) {
  Object.assign(byId("models-outcome"), { textContent: text, className: isProblem ? "problem" : "muted" });
}

async function attempt(button, work) {
  tell("");
  button.disabled = true;
  try {
    await work();
  } catch (error) {
    tell(error.message, true);
  }
  button.disabled = false;
}

const command = (text, work) => action(text, (button) => attempt(button, work));
const pull = (model) => call("admin/pull", { model });

// The library

async function readLibrary() {
  try {
    library = (await call("admin/library")).models;
  } catch (error) {
    tell(error.message, true);
  }
  draw();
}

const deleteButton = ({ name, bytes }) => command("Delete", async () => {
  const detail = `Its files, of ${size(bytes)}, leave the Hugging Face cache.`;
  if (!(await confirmed(`Delete ${name}?`, detail, "Delete"))) return;
  const answer = await (await request(`admin/library/${encodeURIComponent(name)}`, null, { method: "DELETE" })).json();
  tell(`${name} was deleted, which freed ${size(answer.freed_bytes)}.`);
  await readLibrary();
});

const onDisk = (entry) => entry && joined(`${size(entry.bytes)} on disk`, SOURCES[entry.source]);

const libraryRow = (entry) => element("li.model",
  element("div",
    element("b", entry.name),
    element("p.muted", onDisk(entry)),
    entry.error && element("p.problem", entry.error)),
  entry.removable && deleteButton(entry),
  entry.source === "hub" && !entry.error && command("Serve", () => pull(entry.name)));

// The models that are served

function loadButton({ id, state }) {
  const unloads = state === "loaded" || state === "unloading";
  const path = `admin/models/${encodeURIComponent(id)}/${unloads ? "unload" : "load"}`;
  const button = command(unloads ? "Unload" : "Load", () => call(path, {}));
  button.disabled = state !== "loaded" && state !== "unloaded";
  return button;
}

const parameters = (value) => (value >= 1e9 ? `${(value / 1e9).toFixed(1)}B` : `${Math.round(value / 1e6)}M`);

function summary(model) {
  const entry = library.find(({ served_as: id }) => id === model.id);
  return {
    id: model.id,
    state: model.state,
    marks: [model.default && "default", model.pinned && "pinned", model.purpose !== "chat" && model.purpose]
      .filter(Boolean),
    facts: joined(
      model.profile_of && `a profile of ${model.profile_of}`,
      model.family,
      model.parameters && `${parameters(model.parameters)} parameters`,
      onDisk(entry) ?? (model.plan && size(model.plan.weights)),
      model.context && `context ${count(model.context)}`,
      model.backend,
      model.plan && (model.plan.parts.length > 1 || model.plan.streamed_expert_layers) && model.plan.placement,
      model.aliases.length && `also ${model.aliases.join(", ")}`),
    drafter: model.published_drafter,
    progress: model.progress,
    error: model.error,
    entry,
  };
}

const progressBar = ({ file, done_bytes: done, total_bytes: total }) => element("div.progress",
  bar([["computed", done]], total), element("div.muted", line(file, `${size(done)} of ${size(total)}`)));

const isOwner = () => Boolean(status.memory);

const servedRow = (model) => element("li.model",
  element("div",
    element("b", model.id),
    element(model.state === "loaded" ? "span.badge.good" : "span.badge", model.state),
    model.marks.map((mark) => element("span.badge", mark)),
    element("p.muted", model.facts),
    model.drafter && element("p.muted", "A drafter is published for it: ", element("code", `--draft ${model.drafter}`)),
    model.error && element("p.problem", model.error),
    model.progress && progressBar(model.progress)),
  model.entry?.removable && deleteButton(model.entry),
  isOwner() && loadButton(model));

// The hub

function quantRow({ name, quant, bytes, fit, state }) {
  return element("li.model",
    element("div", element("b", quant ?? "safetensors"), element(...FITS[fit])),
    element("span.muted", size(bytes)),
    state ? element("span.muted.state", state) : command("Download", () => pull(name)));
}

function stateOf({ name }) {
  if (status.models.some(({ id, state }) => id === name && state === "downloading")) return "downloading";
  return library.some((entry) => entry.name === name && !entry.error) && "downloaded";
}

const typedName = () => form.elements.model.value.trim();
const namesOneQuant = () => /:[\w.-]+$|\.gguf(\?|$)/i.test(typedName());

form.addEventListener("input", () => {
  form.querySelector("button").textContent = namesOneQuant() ? "Download" : "Find";
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(form.querySelector("button"), async () => {
    quants = null;
    if (namesOneQuant()) await pull(typedName());
    else quants = (await call(`admin/quants/${encodeURIComponent(typedName())}`)).quants;
    if (quants?.length === 0) tell("That repository has no GGUF or safetensors weights.", true);
  }).then(draw);
});

function draw() {
  if (!status) return;
  const others = library.filter((entry) => !entry.served_as);
  show(byId("model-list"), status.models.map(summary), (data) =>
    data.length ? data.map(servedRow) : element("li.muted", "There is none yet. Download one from the hub."));
  show(byId("library"), others, (data) => data.map(libraryRow));
  show(byId("quants"), quants?.map((quant) => ({ ...quant, state: stateOf(quant) })), (data) => data?.map(quantRow));
  byId("library").parentNode.hidden = !others.length;
  form.parentNode.hidden = !isOwner();
}

// Reading the library walks the disks, so it is done only when this view opens or a model comes or goes.
export function showModels(newest) {
  status = newest;
  const key = JSON.stringify(status.models.map(({ id, state }) => [id, state === "downloading"]));
  if (key !== libraryKey && isOwner() && byId("model-list").offsetParent) {
    libraryKey = key;
    readLibrary();
  }
  draw();
}

export function openModels() {
  libraryKey = null;
  if (status) showModels(status);
}
