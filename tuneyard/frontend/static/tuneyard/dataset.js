import { api } from "./api.js";
import { onClick } from "./dom.js";

onClick("[data-skip-bad-rows]", async (button) => {
  await api("PATCH", `datasets/${button.dataset.skipBadRows}`, { skip_bad_rows: true });
  location.reload();
});
onClick("[data-copy-dataset]", async (button) => {
  const copy = await api("POST", `datasets/${button.dataset.copyDataset}/copy`, { storage: button.dataset.storage });
  location.assign(`/datasets/${copy.id}`);
});
