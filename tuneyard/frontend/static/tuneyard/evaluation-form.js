// The form for a new evaluation.
import { $, onClick } from "./dom.js";
import { addItem, markErrors, removeItem, showWhatApplies } from "./settings.js";

const form = $("#evaluation-form");

showWhatApplies(form);
form.addEventListener("change", () => showWhatApplies(form));
form.addEventListener("htmx:afterSwap", ({ target }) => markErrors(form, target)?.focus());
onClick("[data-add-model], [data-add-metric]", (button) => {
  addItem($("[data-list]", button.closest("fieldset")), button.nextElementSibling);
});
onClick("[data-remove-item], [data-remove-reward]", (button) => {
  const adders = button.closest("[data-list]").nextElementSibling;
  removeItem(button.closest("li"));
  $("button", adders).focus();
});
