// Dialogs whose forms call the REST API. A refusal is shown beside its control, and clears nothing.
import { $, element } from "./dom.js";
import { markErrors } from "./settings.js";

// The API's field `name` is the control `${prefix}.name`, and `handle` gets the filled ones by their fields.
export function onDialogSubmit(prefix, handle) {
  const [dialog, errors] = [$(`#${prefix}-dialog`), $(`#${prefix}-errors`)];
  dialog.addEventListener("submit", async (event) => {
    event.preventDefault();
    const [form, button] = [event.target, $(".primary", dialog)];
    const given = [...new FormData(form)].map(([name, value]) => [name.replace(`${prefix}.`, ""), value.trim()]);
    button.disabled = true;
    errors.replaceChildren();
    try {
      await handle(Object.fromEntries(given.filter(([, value]) => value)));
      form.reset();
      dialog.close();
    } catch (error) {
      for (const [field, message] of Object.entries(error.fields ?? { "": error.message })) {
        const note = element("p", { className: "note error", role: "alert" }, element("span", {}, message));
        note.dataset.field = `${prefix}.${field}`;
        errors.append(note);
      }
    }
    button.disabled = false;
    markErrors(form, errors)?.focus();
  });
}
