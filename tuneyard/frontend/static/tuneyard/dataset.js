import { api } from "./api.js";
import { onDialogSubmit } from "./dialogs.js";
import { $, onClick } from "./dom.js";

onClick("[data-skip-bad-rows]", async (button) => {
  await api("PATCH", `datasets/${button.dataset.skipBadRows}`, { skip_bad_rows: true });
  location.reload();
});
onClick("[data-refresh]", async (button) => {
  const fresh = await api("POST", `datasets/${button.dataset.refresh}/refresh`);
  location.assign(`/datasets/${fresh.id}`);
});
onClick("[data-encoding]", (button) => {
  $("#encoding").value = button.dataset.encoding;
  $("#encoding").dispatchEvent(new Event("input", { bubbles: true }));
});
if ($("#copy-dialog")) {
  onDialogSubmit("copy", async (where) => {
    const copy = await api("POST", `datasets/${$("#copy-dialog form").dataset.dataset}/copy`, where);
    location.assign(`/datasets/${copy.id}`);
  });
}
if ($("#resume-dialog")) {
  onDialogSubmit("resume", async (changes) => {
    await api("POST", `datasets/${$("#resume-dialog form").dataset.dataset}/resume`, changes);
    location.reload();
  });
}
