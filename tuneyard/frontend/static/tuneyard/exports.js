// The job page's export dialog.
import { $, onClick } from "./dom.js";
import { addItem, markErrors, removeItem, showWhatApplies } from "./settings.js";

const dialog = $("#export-dialog");

dialog.addEventListener("htmx:afterSwap", ({ target }) => {
  if (target !== dialog) return markErrors(dialog, target)?.focus();
  showWhatApplies($("form", dialog));
  dialog.showModal();
});
dialog.addEventListener("change", ({ target }) => showWhatApplies(target.form));
dialog.addEventListener("exported", () => dialog.close());
onClick("[data-add-source]", (button) => addItem($("[data-list]", dialog), button.nextElementSibling));
onClick("[data-remove-source]", (button) => {
  removeItem(button.closest("li"));
  $("[data-add-source]").focus();
});
