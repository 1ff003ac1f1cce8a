import { api } from "./api.js";
import { $, showError } from "./dom.js";
import { pause, pollDelay } from "./pacing.js";
import { onFilesChosen, uploadFile } from "./upload.js";

const SHORT_READING_MS = 800;

onFilesChosen(async (file) => {
  let dataset = await uploadFile(file, $("#storage").value);
  if (!dataset) return;
  htmx.trigger("#list", "refresh");
  // The list follows a longer reading by itself.
  for (const began = performance.now(); dataset.status === "validating" && performance.now() - began < SHORT_READING_MS; ) {
    await pause(pollDelay(began));
    dataset = await api("GET", `datasets/${dataset.id}`).catch(() => dataset);
    if (dataset.status !== "validating") htmx.trigger("#list", "refresh");
  }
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
