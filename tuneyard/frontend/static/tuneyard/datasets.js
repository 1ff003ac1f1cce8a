import { api } from "./api.js";
import { $, showError } from "./dom.js";
import { onFilesChosen, uploadFile } from "./upload.js";

onFilesChosen(async (file) => {
  if (await uploadFile(file, $("#storage").value)) htmx.trigger("#list", "refresh");
});

$("#import")?.addEventListener("submit", async (event) => {
  event.preventDefault();
  const button = $("#import button");
  button.disabled = true;
  showError(null);
  try {
    const dataset = await api("POST", "datasets", { url: $("#import-url").value, storage: $("#storage").value });
    location.assign(`/datasets/${dataset.id}`);
  } catch (error) {
    showError(error.message);
  } finally {
    button.disabled = false;
  }
});
