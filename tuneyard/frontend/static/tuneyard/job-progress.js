// Keeps the job page's step, figures and time left up to date from step events, without asking the server.
import { $, $$ } from "./dom.js";
import { count, duration, figure, percent } from "./format.js";

const FORMATS = { figure, percent };
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
const DAY_AND_CLOCK = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
let latest = null;

// What the server knew when it drew the part.
export const progressFacts = () => $("#activity").dataset;

function showEnd(secondsLeft) {
  const end = new Date(Date.now() + secondsLeft * 1000);
  $("#time-left").hidden = !secondsLeft;
  $("#time-left b").textContent = duration(secondsLeft);
  $("#time-left span").textContent = `Until about ${(end.toDateString() === new Date().toDateString() ? CLOCK : DAY_AND_CLOCK).format(end)}`;
}

function showElapsed() {
  const elapsed = $("#elapsed");
  if (elapsed) elapsed.textContent = duration((Date.now() - new Date(elapsed.dataset.since)) / 1000);
}

// With no event, for a part that has just been drawn: it may be older than the last step that the stream brought.
export function showProgress(event = latest) {
  latest = event;
  const { lastEvent, totalSteps, secondsLeft, status } = progressFacts();
  const isNewer = event?.number > Number(lastEvent);
  if (status === "running" && totalSteps && isNewer) showEnd(Math.max(0, totalSteps - event.step) * event.seconds_per_step);
  else if (Number(secondsLeft)) showEnd(Number(secondsLeft));
  showElapsed();
  if (!isNewer) return;
  $("#job-progress .figures").hidden = false;
  $("#step").textContent = count(event.step);
  $("#steps-done")?.setAttribute("value", event.step);
  for (const shown of $$("[data-metric]")) shown.textContent = FORMATS[shown.dataset.format](event.metrics[shown.dataset.metric]);
}

showProgress();
setInterval(showElapsed, 1000);
