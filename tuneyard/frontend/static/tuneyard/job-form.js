import { api } from "./api.js";
import { $, $$, element, onClick, showError } from "./dom.js";
import { isUploading, onFilesChosen, uploadFile } from "./upload.js";

const form = $("#job-form");
const defaults = JSON.parse($("#defaults").textContent);
const control = (name) => form.elements.namedItem(name);
const storage = () => control("resources.storage")?.value;
const refresh = (id) => htmx.trigger(`#${id}`, "refresh");
let methodWasChosen = false;

function showWhatApplies() {
  const method = control("method").value;
  for (const part of $$("[data-for]")) part.hidden = part.disabled = part.dataset.for !== method;
  for (const [name, value] of Object.entries((defaults[control("model").value] ?? defaults[""])[method])) {
    if (control(name).options) control(name).options[0].text = `Default (${{ true: "yes", false: "no" }[value] ?? value})`;
    else control(name).placeholder = value;
  }
  if (control("tuning.rank").value > 0) control("tuning.alpha").placeholder = 2 * control("tuning.rank").value;
  control("other_model").hidden = control("model").value !== "";
  $("#model-note").textContent = control("model").selectedOptions[0].dataset.note ?? "";
  $("#offline-type").hidden = $("[name='resources.gpu_type']:checked")?.dataset.online !== "0";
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
  if ($("#data [data-reading]")) return setTimeout(() => $("#data [data-reading]") && refresh("data"), 500);
  const suited = $(".picked li")?.dataset.methods;
  if (!methodWasChosen && ["sft", "grpo"].includes(suited)) control("method").value = suited;
  showWhatApplies();
  refresh("check");
}

function markErrors() {
  for (const marked of $$("[aria-invalid]", form)) marked.ariaInvalid = null;
  for (const note of $$("#check [data-field]")) {
    const wrong = document.getElementById(note.dataset.field);
    wrong?.setAttribute("aria-invalid", "true");
    wrong?.closest("details")?.setAttribute("open", "");
  }
}

form.addEventListener("change", ({ target }) => {
  if (target.id === "add-dataset") return addDataset(target.value);
  if (target.name === "resources.region") return refresh("resources");
  methodWasChosen ||= target.name === "method";
  showWhatApplies();
  if (target.name && target.name !== "name" && !target.name.startsWith("tracking")) refresh("check");
});
form.addEventListener("htmx:afterSwap", ({ target }) => {
  ({ resources: () => refresh("data"), data: followData, check: markErrors })[target.id]?.();
});
// While a job is being submitted, a late preflight must not take its place.
form.addEventListener("htmx:confirm", (event) => {
  if (event.target.id === "check" && form.classList.contains("htmx-request")) event.preventDefault();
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
onClick("[data-copy-dataset]", async (button) => {
  if (!storage()) throw new Error("Create a storage in this region first.");
  const copy = await api("POST", `datasets/${button.dataset.copyDataset}/copy`, { storage: storage() });
  button.closest("li").remove();
  addDataset(copy.id);
});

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
onClick("[data-close]", (button) => button.closest("dialog").close());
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

showWhatApplies();
// htmx attaches its listeners once the document has loaded.
addEventListener("load", followData);
