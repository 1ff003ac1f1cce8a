import { $ } from "./dom.js";
import { onFilesChosen, uploadFile } from "./upload.js";

onFilesChosen(async (file) => {
  if (await uploadFile(file, $("#storage").value)) htmx.trigger("#list", "refresh");
});
