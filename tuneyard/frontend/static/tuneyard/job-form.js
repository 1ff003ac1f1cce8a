import { api } from "./api.js";
import { $, $$, element, onClick, showError } from "./dom.js";
import { addItem, markErrors, removeItem, showWhatApplies } from "./settings.js";
import { isUploading, onFilesChosen, uploadFile } from "./upload.js";

const DECIDE_DEFAULTS = ["model", "other_model", "start_from", "method", "tuning.type", "tuning.rank", "resources.gpus"];

const form = $("#job-form");
const control = (name) => form.elements.namedItem(name);
const storage = () => control("resources.storage")?.value;
// The parts whose request, if one is under way, is about a form that has changed since.
const outdated = new Set();
let methodWasChosen = false;
let wasSubmitted = false;
let defaultsQuery, checkTimer;

function refresh(id) {
  outdated.add(id);
  htmx.trigger(`#${id}`, "refresh");
}

function checkSoon() {
  wasSubmitted = false;
  clearTimeout(checkTimer);
  checkTimer = setTimeout(() => refresh("check"), 300);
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
  if (!model) return;
  const isOffered = [...control("model").options].some((option) => option.value === model);
  control("model").value = isOffered ? model : "";
  control("other_model").value = isOffered ? "" : model;
  control("tuning.type").value = tuning;
}

function addDataset(id) {
  $("#data").append(element("input", { type: "hidden", name: "datasets", value: id }));
  refresh("data");
}

async function upload(file) {
  $("#submit").disabled = true;
  const dataset = await uploadFile(file, storage());
  $("#submit").disabled = isUploading();
  if (dataset) addDataset(dataset.id);
}

function followData() {
  showWhatApplies(form);
  if ($("#data [data-reading]")) return setTimeout(() => $("#data [data-reading]") && refresh("data"), 500);
  const suited = $("#data li")?.dataset.methods.split(" ");
  if (!methodWasChosen && suited?.[0] && !suited.includes(control("method").value)) control("method").value = suited[0];
  followChoices();
  checkSoon();
  if ($("#trial").open) refresh("trial-row");
}

form.addEventListener("change", ({ target }) => {
  if (target.id === "add-dataset") return addDataset(target.value);
  if (target.name === "resources.region") return refresh("resources");
  if (target.name === "start_from") followStart();
  methodWasChosen ||= target.name === "method";
  followChoices();
  if (target.name && target.name !== "name" && !target.closest("#trial")) checkSoon();
});
form.addEventListener("htmx:afterSwap", ({ target, detail }) => {
  if (target.id === "resources") {
    followChoices();
    refresh("data");
  }
  if (target.id === "data") followData();
  if (target.id === "check" || target.id === "trial-scores") {
    const wrong = markErrors(form, target);
    // Only after a click: a preflight must not take the focus from someone who is typing.
    if (detail.requestConfig.elt !== target) wrong?.focus();
  }
});
// A tracker's key is sent only with the job.
form.addEventListener("htmx:configRequest", ({ target, detail }) => {
  if (target !== form) for (const { name } of $$("[type=password]", form)) delete detail.parameters[name];
});
form.addEventListener("submit", () => (wasSubmitted = true));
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
  await upload(new File([await (await fetch(example)).blob()], example.split("/").pop()));
});
onClick("[data-remove]", (button) => {
  button.closest("li").remove();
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

onClick("[data-add-reward]", (button) => {
  addItem($("[data-list]"), button.nextElementSibling);
  checkSoon();
});
onClick("[data-remove-reward]", (button) => {
  removeItem(button.closest("li"));
  $("[data-add-reward]").focus();
  checkSoon();
});
$("#trial").addEventListener("toggle", ({ target }) => target.open && refresh("trial-row"));
$("#trial_row").addEventListener("input", () => refresh("trial-row"));
// Enter would start the job.
$("#trial_row").addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());

function onDialogSubmit(id, handle) {
  const dialog = $(`#${id}`);
  dialog.addEventListener("submit", async (event) => {
    event.preventDefault();
    const button = $(".primary", dialog);
    const filled = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value);
    button.disabled = true;
    showError(null, $(".error", dialog));
    try {
      await handle(Object.fromEntries(filled));
      event.target.reset();
      dialog.close();
    } catch (error) {
      showError(error.message, $(".error", dialog));
    }
    button.disabled = false;
  });
}

function showBucketControls() {
  const kind = $("#storage-dialog form").elements.kind;
  kind[0].disabled = !control("shown_region").dataset.hasStore;
  if (kind[0].disabled) kind.value = "s3";
  $("#own-bucket").hidden = kind.value !== "s3";
  $("#storage-dialog [data-region]").textContent = control("resources.region").value;
}

onClick("[data-open]", (button) => {
  showBucketControls();
  $(`#${button.dataset.open}`).showModal();
});
onClick("[data-built-in]", (button) => ($("#hub").value = button.dataset.builtIn));
$("#storage-dialog").addEventListener("change", showBucketControls);
onDialogSubmit("storage-dialog", async ({ name, kind, ...bucket }) => {
  const s3 = Object.fromEntries(Object.entries(bucket).map(([key, value]) => [key.replace("s3.", ""), value]));
  const region = control("resources.region").value;
  const created = await api("POST", "storages", { name, region, s3: kind === "s3" ? s3 : null });
  $("#resources").append(element("input", { type: "hidden", name: "new_storage", value: created.id }));
  refresh("resources");
});
onDialogSubmit("hub-dialog", async (source) => {
  if (!storage()) throw new Error("Create a storage for it first.");
  addDataset((await api("POST", "datasets", { ...source, storage: storage() })).id);
});

followChoices();
// htmx attaches its listeners once the document has loaded.
addEventListener("load", followData);
