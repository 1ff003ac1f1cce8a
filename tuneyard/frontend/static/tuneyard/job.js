// Keeps the job page live from the job's event stream.
import { api } from "./api.js";
import { drawCharts } from "./charts.js";
import { $, element } from "./dom.js";
import { machineCharts, trainingCharts } from "./job-charts.js";

const state = JSON.parse($("#job-state").textContent);
const log = $("#log");
const MOST_LINES = 5000;
const MACHINE_MILLISECONDS = 5000;
let isReadingRollouts = false;

// Runs at once, then at most once an interval, and never misses the last call.
function throttled(run, milliseconds) {
  let [busy, wanted] = [false, false];
  return async () => {
    wanted = true;
    if (busy) return;
    busy = true;
    while (wanted) {
      wanted = false;
      await run().catch(() => (wanted = true));
      await new Promise((resolve) => setTimeout(resolve, milliseconds));
    }
    busy = false;
  };
}

function refresher(id, { milliseconds = 700, isWanted = () => true, then } = {}) {
  const part = $(`#job-${id}`);
  let shown;
  return throttled(async () => {
    // A viewer has no playground, and an interactive run's settings never change.
    if (!part?.dataset.url || !isWanted()) return;
    const response = await fetch(part.dataset.url, { headers: { "HX-Request": "true" } });
    if (response.headers.has("HX-Refresh")) return location.reload();
    if (!response.ok) throw new Error(response.statusText);
    const html = await response.text();
    if (html === shown || !isWanted()) return;
    // Unlike innerHTML, this keeps the focus and sets up the new part's buttons.
    htmx.swap(part, (shown = html), { swapStyle: "innerHTML" });
    then?.();
  }, milliseconds);
}

// New steps must not replace the replies that someone is reading.
function mayReplaceRollouts() {
  const shown = $("#rollouts");
  // The method is not known until the data has been read.
  if (!shown) return !state.points.length || "signal_share" in state.points[0];
  const { top, bottom } = shown.getBoundingClientRect();
  return "empty" in shown.dataset || !(isReadingRollouts || (bottom > 0 && top < innerHeight));
}

const charts = throttled(() => {
  const { bestStep } = $("#weights").dataset;
  return drawCharts($("#charts"), trainingCharts(state.points, state.scores, bestStep ? Number(bestStep) : null));
}, 1000);
const machine = throttled(async () => {
  if (state.isInteractive) return;
  const { results } = await api("GET", `jobs/${state.id}/machine`);
  $("#machine").hidden = !results.length;
  await drawCharts($("#machine .charts"), machineCharts(results));
}, MACHINE_MILLISECONDS / 2);
const [heading, verdict, progress, choices, inputs] = ["heading", "verdict", "progress", "choices", "inputs"].map((id) => refresher(id));
const outputs = refresher("outputs", { then: charts });
const rollouts = refresher("rollouts", { milliseconds: 2000, isWanted: mayReplaceRollouts });

const LINES = {
  log: (event) => event.message,
  status: (event) => `The job is now ${event.status}.`.replace(/is now (succeeded|failed)/, "has $1"),
  waiting: (event) => event.reason,
  phase: (event) => `${state.phases[event.phase]}.`,
  plan: (event) => event.first_step > 1 && `Continuing after step ${event.first_step - 1}.`,
  checkpoint: ({ kind, name, step }) =>
    kind === "result" ? "Stored the result." : `Stored ${name ? `“${name}”` : "the checkpoint"} of step ${step}.`,
};
const REDRAWN_BY = {
  log: [],
  status: [heading, verdict, progress, rollouts, choices, outputs, inputs, machine],
  waiting: [heading, progress],
  phase: [progress],
  plan: [verdict, progress, charts, rollouts],
  step: [progress, charts, rollouts],
  score: [charts],
  checkpoint: [choices, outputs],
  evaluation: [verdict],
  tracker: [heading],
};

function addLines(events) {
  const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  for (const event of events) {
    const text = LINES[event.type]?.(event);
    const time = new Date(event.time * 1000).toLocaleTimeString(undefined, { hour12: false });
    if (text) log.append(element("div", { className: event.level ?? "" }, element("span", {}, time), element("span", {}, text)));
  }
  while (log.children.length > MOST_LINES) log.firstChild.remove();
  if (isFollowing) log.scrollTop = log.scrollHeight;
}

function receive({ data }) {
  const event = JSON.parse(data);
  state.lastEvent = event.number;
  if (event.type === "step") state.points.push({ step: event.step, ...event.metrics });
  else addLines([event]);
  if (event.type === "score") state.scores = [...state.scores.filter(({ step }) => step !== event.step), event];
  if (event.type === "plan") {
    for (const series of ["points", "scores"]) state[series] = state[series].filter(({ step }) => step < event.first_step);
  }
  for (const redraw of REDRAWN_BY[event.type]) redraw();
}

// Our own reconnect, since the browser's gives up for good on a proxy's 502.
function follow() {
  const stream = new EventSource(`/api/v1/jobs/${state.id}/stream?after=${state.lastEvent}`);
  for (const type of Object.keys(REDRAWN_BY)) stream.addEventListener(type, receive);
  stream.addEventListener("end", () => stream.close());
  stream.onopen = () => ($("#offline").hidden = true);
  stream.onerror = () => {
    stream.close();
    $("#offline").hidden = false;
    progress();
    setTimeout(follow, 2000);
  };
}

addLines(state.events);
for (const draw of [charts, machine]) {
  draw();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}
$("#job-rollouts").addEventListener("htmx:beforeRequest", ({ target }) => (isReadingRollouts = target.id !== "rollouts-latest"));
if (!state.hasEnded) {
  follow();
  // Validation's progress is not an event, as it would only clutter the job's history.
  setInterval(() => $("#activity").dataset.status === "validating" && progress(), 1000);
  // Nor is its place in the queue.
  setInterval(() => $("#activity").dataset.status === "queued" && !document.hidden && progress(), 3000);
  // Nor are the machine's samples, which are many.
  setInterval(() => $("#activity").dataset.status === "running" && !document.hidden && machine(), MACHINE_MILLISECONDS);
}
