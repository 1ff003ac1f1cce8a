// The form that has a teacher answer a dataset. It can be sent only once the cost is that of its settings.
import { $ } from "./dom.js";
import { runForm } from "./settings.js";

const TYPING_MILLISECONDS = 500;
const [form, cost, start] = [$("#teacher-form"), $("#cost"), $("#start")];
let [timer, isOutdated] = [null, true];

function askForCost() {
  start.disabled = isOutdated = true;
  clearTimeout(timer);
  timer = setTimeout(() => cost.dispatchEvent(new Event("refresh")), TYPING_MILLISECONDS);
}

runForm(form);
askForCost();
form.addEventListener("input", askForCost);
cost.addEventListener("htmx:beforeSend", () => (isOutdated = false));
cost.addEventListener("htmx:afterRequest", () => (start.disabled = isOutdated));
