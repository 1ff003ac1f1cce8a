// The job page's playground: one prompt to two models, whose replies are streamed side by side.
import { ApiError, pageHeaders } from "./api.js";
import { $, $$ } from "./dom.js";
import { count } from "./format.js";
import { linesOf } from "./responses.js";

const form = $("#playground form");
const { weights, images } = form.elements;
const [send, stop] = [$("#playground-send"), $("#playground-stop")];
let stopping;
let picked;

const counted = (tokens) => `${count(tokens)} token${tokens === 1 ? "" : "s"}`;
// Each gives the status line and its tone.
const STATES = {
  sending: () => ["Sending the prompt.", "running"],
  queued: ({ reason }) => [`Waiting for a device. ${reason}`, "queued"],
  loading: ({ reason }) => [reason, "running"],
  working: () => ["Reading the prompt.", "running"],
  writing: () => ["Writing.", "running"],
  stop: ({ tokens }) => [`Finished after ${counted(tokens)}.`, ""],
  length: ({ tokens }) => [`Cut off at the limit of ${counted(tokens)}.`, "warning"],
  stopped: () => ["You stopped it.", ""],
  failed: ({ reason }) => [reason, "error"],
};

function show(side, update) {
  const box = $(".reply", side);
  const isFollowing = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  for (const part of ["reasoning", "answer"]) if (update[part]) $(`.${part}`, side).append(update[part]);
  if (isFollowing) box.scrollTop = box.scrollHeight;
  // A sign of life from a host that is part way through the reply.
  if (update.state === "working" && side.dataset.state === "writing") return;
  side.dataset.state = update.state;
  const [textContent, className] = STATES[update.state](update);
  const status = $("[role=status]", side);
  // A screen reader would say it again for every token.
  if (status.textContent !== textContent) Object.assign(status, { textContent, className });
}

async function ask(side, signal) {
  for (const part of $$(".reply > *", side)) part.replaceChildren();
  show(side, { state: "sending" });
  const body = new FormData(form);
  body.append("side", side.dataset.side);
  const headers = { ...pageHeaders(), "HX-Request": "true" };
  let end = { state: "failed", reason: "The connection to the server was lost. Send the prompt again." };
  try {
    const response = await fetch(form.action, { method: "POST", headers, body, signal });
    if (!response.ok) throw new ApiError(response.status, await response.text());
    for await (const line of linesOf(response)) show(side, JSON.parse(line));
  } catch (error) {
    if (signal.aborted) end = { state: "stopped" };
    else if (error instanceof ApiError) end.reason = error.message;
  }
  if (!["stop", "length", "failed"].includes(side.dataset.state)) show(side, end);
}

function setBusy(isBusy) {
  const [from, to] = isBusy ? [send, stop] : [stop, send];
  const hadFocus = document.activeElement === from;
  [from.disabled, to.disabled] = [true, false];
  if (hadFocus) to.focus({ preventScroll: true });
}

// Until someone picks, the newest weights are the choice.
function showChoice() {
  if ([...weights.options].some(({ value }) => value === picked)) weights.value = picked;
  $("#playground-model").textContent = weights.selectedOptions[0]?.dataset.model ?? "";
}

function showAttached() {
  const files = [...images.files];
  form.elements.prompt.required = $("#playground-no-images").hidden = !files.length;
  $("#playground-attached").replaceChildren(
    ...files.map((file) => {
      const [image, reader] = [Object.assign(new Image(), { alt: file.name }), new FileReader()];
      reader.addEventListener("load", () => image.setAttribute("src", reader.result));
      reader.readAsDataURL(file);
      return image;
    }),
  );
}

if (images) {
  images.addEventListener("change", showAttached);
  $("#playground-no-images").addEventListener("click", () => {
    images.value = "";
    images.focus();
    showAttached();
  });
  form.elements.prompt.addEventListener("paste", ({ clipboardData }) => {
    // A copied cell or paragraph comes with a picture of itself.
    if (!clipboardData.files.length || clipboardData.getData("text")) return;
    const all = new DataTransfer();
    for (const file of [...images.files, ...clipboardData.files]) all.items.add(file);
    images.files = all.files;
    showAttached();
  });
  showAttached();
}
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (send.disabled) return;
  stopping = new AbortController();
  setBusy(true);
  $("#playground .sides").hidden = false;
  $("[data-side=tuned] h3 span").textContent = weights.selectedOptions[0].text;
  await Promise.all($$("[data-side]").map((side) => ask(side, stopping.signal)));
  setBusy(false);
});
form.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => key === "Enter" && (ctrlKey || metaKey) && form.requestSubmit());
// The browser cannot point at a wrong value that is folded away.
form.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);
stop.addEventListener("click", () => stopping.abort());
weights.addEventListener("change", () => {
  picked = weights.value;
  showChoice();
});
weights.addEventListener("htmx:afterSwap", showChoice);
showChoice();
