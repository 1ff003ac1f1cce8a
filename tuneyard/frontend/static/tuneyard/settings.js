// For forms of settings: show only the controls that apply, and put each error beside its control.
import { $, $$, element, onClick } from "./dom.js";

// `data-when="method=sft,dpo resources.gpus!=1"`: every condition must hold, or one of those joined by `|`. A disabled control is not sent.
export function showWhatApplies(form) {
  const holds = (condition) => {
    const [, name, not, values] = condition.match(/^(.+?)(!?)=(.*)$/);
    const control = form.elements.namedItem(name);
    const value = control.disabled ? "" : control.type === "checkbox" ? String(control.checked) : control.value.trim();
    return values.split(",").includes(value) !== Boolean(not);
  };
  for (const part of $$("[data-when]", form)) {
    part.hidden = !part.dataset.when.split(" ").every((either) => either.split("|").some(holds));
    for (const control of part.matches("fieldset") ? [part] : $$("input, select, textarea", part)) control.disabled = part.hidden;
  }
}

// The control of `grpo.rewards.0.pattern`, or else the nearest part that holds it.
function placeOf(field) {
  const path = field.split(".");
  for (; path.length; path.pop()) {
    const place = document.getElementById(path.join("."));
    if (place) return place;
  }
  return null;
}

// `summary` holds what parts/errors.html drew. Returns the first wrong control.
export function markErrors(form, summary) {
  for (const note of $$(".field-error", form)) note.remove();
  for (const marked of $$("[aria-invalid]", form)) {
    marked.ariaInvalid = null;
    marked.removeAttribute("aria-describedby");
  }
  const wrong = $$("[data-field]", summary).flatMap((error, number) => {
    const place = placeOf(error.dataset.field);
    if (!place || place.closest("[hidden]")) return [];
    const note = element("small", { id: `${summary.id}-${number}`, className: "error field-error" }, $("span", error).textContent);
    place.after(note);
    // A group of controls can take the focus only once it has this attribute.
    if (place.tabIndex < 0) place.tabIndex = -1;
    place.ariaInvalid = "true";
    place.setAttribute("aria-describedby", note.id);
    place.closest("details")?.setAttribute("open", "");
    const label = place.labels?.[0]?.textContent;
    if (label && !$("b", error)) error.prepend(element("b", {}, `${label}: `));
    error.hidden = "onlyUnplaced" in summary.dataset;
    return [place];
  });
  return wrong[0];
}

// The server reads a list from names such as `sources.0.id`, and names an error the same way.
function renumber(list) {
  const numbered = new RegExp(`^${list.dataset.list.replaceAll(".", "\\.")}\\.\\w+`);
  for (const [place, item] of [...list.children].entries()) {
    for (const part of $$("[id], [for]", item)) {
      for (const name of ["id", "name", "for"].filter((name) => part.hasAttribute(name))) {
        part.setAttribute(name, part.getAttribute(name).replace(numbered, `${list.dataset.list}.${place}`));
      }
    }
  }
}

export function addItem(list, template, { focus = true } = {}) {
  list.append(template.content.cloneNode(true));
  renumber(list);
  if (focus) $("input:not([type=hidden]), select, textarea", list.lastElementChild).focus();
}

export function removeItem(item) {
  const list = item.parentElement;
  item.remove();
  renumber(list);
}

// For a page's one form, which has lists of models or rewards and shows its refusals in `#form-errors`.
export function runForm(form) {
  const changed = () => form.dispatchEvent(new Event("input"));
  showWhatApplies(form);
  form.addEventListener("change", () => showWhatApplies(form));
  $("#form-errors").addEventListener("htmx:afterSwap", ({ target }) => markErrors(form, target)?.focus());
  onClick("[data-add-model], [data-add-metric], [data-add-reward]", (button) => {
    addItem($("[data-list]", button.closest("fieldset")), button.nextElementSibling);
    changed();
  });
  onClick("[data-remove-item], [data-remove-reward]", (button) => {
    const adders = button.closest("[data-list]").nextElementSibling;
    removeItem(button.closest("li"));
    $("button", adders).focus();
    changed();
  });
}
