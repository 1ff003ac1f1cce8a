// What every page does.
import { api, csrfToken } from "./api.js";
import { $, element, localiseTimes, onClick, showError } from "./dom.js";

localiseTimes();
setInterval(localiseTimes, 30_000);
document.addEventListener("htmx:afterSwap", localiseTimes);
document.addEventListener("htmx:configRequest", (event) => (event.detail.headers["X-CSRFToken"] = csrfToken()));
document.addEventListener("htmx:sendError", () => showError("The server did not answer. Nothing you typed is lost."));
document.addEventListener("htmx:responseError", ({ detail: { xhr } }) => {
  if (xhr.status === 401) showError("You are signed out. Nothing you typed is lost: sign in again in another tab, then retry.");
  else showError(`The server answered HTTP ${xhr.status}. Nothing you typed is lost; try again.`);
});
document.addEventListener("htmx:afterRequest", (event) => {
  if (event.detail.successful && $("#page-error").textContent.includes("Nothing you typed")) showError(null);
});
document.addEventListener("submit", (event) => {
  if (event.target.dataset.confirm && !confirm(event.target.dataset.confirm)) event.preventDefault();
});

onClick("button[data-post]", async (button) => {
  await api("POST", button.dataset.post);
  if ("reload" in button.dataset) location.reload();
});
onClick("button[data-delete]", async (button) => {
  await api("DELETE", button.dataset.delete);
  if (button.dataset.then) location.assign(button.dataset.then);
  else location.reload();
});
onClick("button[data-open]", (button) => $(button.dataset.open).showModal());
onClick("[data-close]", (button) => button.closest("dialog").close());
onClick("[data-copy], [data-copy-text]", async (button) => {
  const text = button.dataset.copyText ?? $(button.dataset.copy).textContent;
  // The clipboard API exists only over HTTPS and on localhost.
  if (navigator.clipboard) await navigator.clipboard.writeText(text);
  else {
    const source = element("textarea", { className: "hidden", value: text });
    button.after(source);
    source.select();
    document.execCommand("copy");
    source.remove();
    button.focus();
  }
  button.dataset.label ??= button.textContent;
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = button.dataset.label), 2000);
});
