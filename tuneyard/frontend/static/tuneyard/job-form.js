import { api } from "./api.js";
import { onDialogSubmit } from "./dialogs.js";
import { $, $$, element, onClick, showError } from "./dom.js";
import { draftOf, fill, valuesOf } from "./drafts.js";
import { pollDelay } from "./pacing.js";
import { fetchPart } from "./responses.js";
import { addItem, markErrors, removeItem, showWhatApplies } from "./settings.js";
import { offerNewStorage } from "./storage-dialog.js";
import { isUploading, onFilesChosen, uploadFile } from "./upload.js";

const DECIDE_DEFAULTS = ["model", "other_model", "start_from", "method", "tuning.type", "tuning.rank", "resources.gpus"];
// Long enough that half of a number is seldom checked.
const TYPING_MS = 900;

const form = $("#job-form");
const control = (name) => form.elements.namedItem(name);
const storage = () => control("resources.storage")?.value;
const isReading = () => $("#data [data-reading]") !== null;
// The parts whose request, if one is under way, is about a form that has changed since.
const outdated = new Set();
// The ids of the examples that were added, by name.
const examples = new Map();
const draft = draftOf("job");
let methodWasChosen = draft.saved?.methodWasChosen ?? "hasMethod" in form.dataset;
let modelWasChosen = draft.saved?.modelWasChosen ?? false;
let isRestored = !draft.saved;
let wasSubmitted = false;
let wasReading = false;
let defaultsQuery, checkTimer, readingBegan;

function refresh(id) {
  outdated.add(id);
  htmx.trigger(`#${id}`, "refresh");
}

function saveDraft() {
  if (!isRestored) return;
  const all = (selector, within = form) => $$(selector, within).map(({ value }) => value);
  const datasets = all("[name=datasets]");
  const lists = Object.fromEntries($$("[data-list]").map((list) => [list.id, all("[type=hidden][name$='.type']", list)]));
  draft.save({ values: valuesOf(form), datasets, lists, methodWasChosen, modelWasChosen, key: control("idempotency_key").value });
}

async function restoreDraft({ values, datasets, lists = {}, key }) {
  // The same key, so that starting the same job again leads to the one that was started.
  control("idempotency_key").value = key;
  for (const [id, types] of Object.entries(lists)) {
    const list = document.getElementById(id);
    list.replaceChildren();
    for (const type of types) addItem(list, $(`template[data-type="${type}"]`, list.parentElement), { focus: false });
  }
  fill(form, values);
  const chosen = new URLSearchParams([...datasets.map((id) => ["datasets", id]), ["resources.region", values["resources.region"]]]);
  chosen.set("evaluation.dataset", values["evaluation.dataset"] ?? "");
  for (const part of [$("#resources"), $("#data")]) {
    part.innerHTML = await fetchPart(part.getAttribute("hx-post"), chosen);
    fill(part, values);
  }
  showWhatApplies(form);
  for (const details of $$("details", form)) {
    details.open ||= $$("input, textarea", details).some((input) => input.value !== input.defaultValue || input.checked !== input.defaultChecked);
  }
}

function checkSoon(milliseconds = 300) {
  saveDraft();
  wasSubmitted = false;
  clearTimeout(checkTimer);
  checkTimer = setTimeout(() => refresh("check"), milliseconds);
}

async function showDefaults() {
  const chosen = [...new FormData(form)].filter(([name, value]) => DECIDE_DEFAULTS.includes(name) && value);
  const query = String(new URLSearchParams(chosen));
  if (query === defaultsQuery) return;
  defaultsQuery = query;
  // The preflight is asked at the same time, and says so if the server is away.
  const defaults = await fetch(`${form.dataset.defaults}?${query}`).then((response) => response.json()).catch(() => ({}));
  if (query !== defaultsQuery) return;
  for (const [name, value] of Object.entries(defaults)) {
    if (control(name).options) control(name).options[0].text = value ? `Default (${value})` : "Default";
    else control(name).placeholder = value;
  }
}

function followChoices() {
  showWhatApplies(form);
  showDefaults();
  $("#model-note").textContent = control("model").selectedOptions[0].dataset.note ?? "";
  $("#offline-type").hidden = $("[name='resources.gpu_type']:checked")?.dataset.online !== "0";
}

function followStart() {
  const { model, tuning } = control("start_from").selectedOptions[0].dataset;
  $("#start-note").textContent = "";
  if (!model) return;
  const choices = () => [control("model").value, control("other_model").value, control("tuning.type").value].join();
  const before = choices();
  const isOffered = [...control("model").options].some((option) => option.value === model);
  control("model").value = isOffered ? model : "";
  control("other_model").value = isOffered ? "" : model;
  control("tuning.type").value = tuning;
  if (choices() !== before) $("#start-note").textContent = "The model and the tuning above now match these weights.";
}

function addDataset(id) {
  const pending = element("input", { type: "hidden", name: "datasets", value: id });
  pending.dataset.reading = "";
  $("#data").append(pending);
  saveDraft();
  refresh("data");
}

async function upload(file) {
  const dataset = await uploadFile(file, storage());
  if (dataset) addDataset(dataset.id);
  else $("#waiting").hidden = true;
  return dataset;
}

// The method follows the data, so a job that is started early has to wait until that has been read.
const mustWait = () => isUploading() || (!methodWasChosen && isReading());

function followImages() {
  const model = control("model");
  if (modelWasChosen || !model.dataset.forImages) return;
  const suited = $("#data [data-images]") ? model.dataset.forImages : $("[selected]", model).value;
  if (model.value === suited) return;
  model.value = suited;
  // A job that was started early must not run on a model that nobody has seen.
  $("#waiting").hidden = true;
}

function followData() {
  showWhatApplies(form);
  // Once, so that the preflight does not go on speaking of the data that was there before.
  if (isReading() && !wasReading) {
    readingBegan = performance.now();
    checkSoon();
  }
  wasReading = isReading();
  if (wasReading) return setTimeout(() => isReading() && refresh("data"), pollDelay(readingBegan));
  const suited = $("#data li")?.dataset.methods.split(" ");
  if (!methodWasChosen && suited?.[0]) control("method").value = suited[0];
  followImages();
  followChoices();
  checkSoon(0);
  if ($("#trial").open) refresh("trial-row");
  if (!$("#waiting").hidden) form.requestSubmit();
}

const isSetting = (target) => target.name && target.name !== "name" && !target.closest("#trial, #trial_calls");

function forgetScores() {
  outdated.add("try");
  $("#trial-scores").replaceChildren();
  $("#trial-episode").replaceChildren();
}

// As in a spec, an environment's own reward takes the place of the default one.
function dropDefaultReward() {
  const list = document.getElementById("grpo.rewards");
  const given = $$("input, select, textarea", list).map(({ value }) => value);
  if (given.join("") !== "math") return;
  list.replaceChildren();
  addItem(list, $('template[data-type="environment"]', list.parentElement), { focus: false });
}

form.addEventListener("input", ({ target }) => {
  if (/^grpo\.environment\.(source|url)$/.test(target.name)) dropDefaultReward();
  saveDraft();
  if (target.closest("[data-list], #trial, [id='grpo.environment']")) forgetScores();
  // An answer that is on its way would put back what was there.
  if (target.closest(":is(#data, #resources).htmx-request") && target.name) refresh(target.closest("#data, #resources").id);
  // Half of a model's id would be looked up on the Hub, and half of an address be called.
  if (!target.matches("input:not([type]), textarea") || !isSetting(target) || /(^other_|\.)(model|url)$/.test(target.name)) return;
  followChoices();
  checkSoon(TYPING_MS);
});
form.addEventListener("change", ({ target }) => {
  if (target.id === "add-dataset") return addDataset(target.value);
  if (target.name === "resources.region") return refresh("resources");
  if (target.name === "start_from") followStart();
  methodWasChosen ||= target.name === "method";
  modelWasChosen ||= ["model", "start_from"].includes(target.name);
  followChoices();
  if (isSetting(target)) checkSoon();
});
form.addEventListener("htmx:afterSwap", ({ target, detail }) => {
  if (target.id === "resources") {
    followChoices();
    refresh("data");
  }
  if (target.id === "data") followData();
  if (["check", "trial-scores", "trial-episode"].includes(target.id)) {
    const wrong = markErrors(form, target);
    // Only after a click: a preflight must not take the focus from someone who is typing.
    if (detail.requestConfig.elt !== target) (wrong ?? $("#refused", target))?.focus();
  }
});
// A key is sent only with the job, and a judge's also to try that judge.
form.addEventListener("htmx:configRequest", ({ target, detail }) => {
  const isNeeded = (name) => target === form || (target.id === "try" && name.startsWith("grpo.rewards."));
  for (const { name } of $$("[type=password]", form)) if (!isNeeded(name)) delete detail.parameters[name];
});
form.addEventListener("htmx:confirm", (event) => {
  if (event.target !== form) return;
  wasSubmitted = $("#waiting").hidden = !mustWait();
  if (wasSubmitted) return;
  event.preventDefault();
  // In case a lost request has ended the polling.
  if (!isUploading()) refresh("data");
});
onClick("[data-stop-waiting]", () => ($("#waiting").hidden = true));
form.addEventListener("htmx:beforeRequest", ({ target }) => outdated.delete(target.id));
form.addEventListener("htmx:beforeSwap", ({ detail }) => {
  const { id } = detail.requestConfig.elt;
  // A late preflight must not take the place of a submission's refusal.
  if (outdated.has(id) || (id === "check" && wasSubmitted)) detail.shouldSwap = false;
});
// The dataset may have been mended on its own page, in another tab.
addEventListener("focus", () => $(".picked .invalid") && refresh("data"));

onFilesChosen(upload);
onClick("[data-example]", async ({ dataset: { example } }) => {
  const name = example.split("/").pop();
  if ($(`[name=datasets][value="${examples.get(name)}"]`) || $$("#data li").some((item) => item.dataset.name === name)) return;
  if ($(`#add-dataset [value="${examples.get(name)}"]`)) return addDataset(examples.get(name));
  examples.set(name, (await upload(new File([await (await fetch(example)).blob()], name)))?.id);
});
onClick("[data-remove]", (button) => {
  button.closest("li").remove();
  $("#file").focus();
  forgetScores();
  refresh("data");
});
onClick("[data-skip-bad-rows]", async (button) => {
  await api("PATCH", `datasets/${button.dataset.skipBadRows}`, { skip_bad_rows: true });
  refresh("data");
});
onClick("[data-without-answers]", async (button) => {
  const path = `datasets/${button.dataset.withoutAnswers}`;
  const { options } = await api("GET", path);
  await api("PATCH", path, { options: { ...options, method: "grpo", answers: "optional" } });
  refresh("data");
});
onClick("[data-copy-dataset]", async (button) => {
  if (!storage()) throw new Error("Create a storage in this region first.");
  const copy = await api("POST", `datasets/${button.dataset.copyDataset}/copy`, { storage: storage() });
  button.closest("li").remove();
  addDataset(copy.id);
});

onClick("[data-add-reward], [data-add-metric]", (button) => {
  addItem($("[data-list]", button.closest("fieldset")), button.nextElementSibling);
  forgetScores();
  checkSoon();
});
onClick("[data-remove-reward]", (button) => {
  const adders = button.closest("[data-list]").nextElementSibling;
  removeItem(button.closest("li"));
  $("button", adders).focus();
  forgetScores();
  checkSoon();
});
$("#trial").addEventListener("toggle", ({ target }) => target.open && refresh("trial-row"));
$("#trial_row").addEventListener("input", () => refresh("trial-row"));

$("#code").addEventListener("htmx:afterSwap", () => $("#code-dialog").showModal());
$("#code").addEventListener("change", () => showWhatApplies($("#code")));

offerNewStorage(
  (created) => {
    control("resources.region").value = created.region;
    $("#resources").append(element("input", { type: "hidden", name: "new_storage", value: created.id }));
    refresh("resources");
  },
  () => control("resources.region").value,
);
onClick("[data-built-in]", (button) => ($("[name='hub.hub']").value = button.dataset.builtIn));
onDialogSubmit("hub", async (source) => {
  if (!storage()) throw new Error("Create a storage for it first.");
  addDataset((await api("POST", "datasets", { ...source, storage: storage() })).id);
});

followChoices();
// htmx attaches its listeners once the document has loaded.
addEventListener("load", async () => {
  try {
    if (draft.saved) await restoreDraft(draft.saved);
    isRestored = true;
  } catch (error) {
    showError(`The data and the resources that you chose could not be restored. ${error.message} Reload to try again.`);
  }
  followData();
});
