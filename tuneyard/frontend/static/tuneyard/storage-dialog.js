import { api } from "./api.js";
import { onDialogSubmit } from "./dialogs.js";
import { $, onClick } from "./dom.js";
import { showWhatApplies } from "./settings.js";

const form = $("#storage-dialog form");
const { kind, "storage.region": regions } = form.elements;

function followChoices() {
  kind[0].disabled = !regions.selectedOptions[0]?.hasAttribute("data-has-store");
  if (kind[0].disabled) kind.value = "s3";
  showWhatApplies(form);
}

export function offerNewStorage(onCreated, likeliestRegion = () => regions.value) {
  form.addEventListener("change", followChoices);
  onClick("[data-new-storage]", () => {
    regions.value = likeliestRegion();
    followChoices();
    $("#storage-dialog").showModal();
  });
  onDialogSubmit("storage", async ({ name, region, kind, ...bucket }) => {
    const s3 = Object.fromEntries(Object.entries(bucket).map(([key, value]) => [key.replace("s3.", ""), value]));
    onCreated(await api("POST", "storages", { name, region, s3: kind === "s3" ? s3 : null }));
  });
}
