// Small helpers that the pages' scripts share.

export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function showError(message, box = $("#page-error")) {
  box.textContent = message ?? "";
  box.hidden = !message;
  if (message) box.scrollIntoView({ block: "nearest" });
}

// Listens on the document, so it also covers buttons that are drawn later.
export function onClick(selector, handle) {
  document.addEventListener("click", async (event) => {
    const button = event.target.closest(selector);
    if (!button || (button.dataset.confirm && !confirm(button.dataset.confirm))) return;
    showError(null);
    try {
      await handle(button);
    } catch (error) {
      showError(error.message);
    }
  });
}

export function localiseTimes() {
  const format = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
  for (const time of $$("time[datetime]")) time.textContent = format.format(new Date(time.dateTime));
}
