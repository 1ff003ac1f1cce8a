// Keeps the job page live from the job's event stream.
import { drawCharts } from "./charts.js";
import { $, element, localiseTimes } from "./dom.js";

const state = JSON.parse($("#job-state").textContent);
const log = $("#log");
const MOST_LINES = 5000;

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

function refresher(id) {
  const part = $(`#job-${id}`);
  let shown;
  return throttled(async () => {
    const response = await fetch(part.dataset.url, { headers: { "HX-Request": "true" } });
    if (response.headers.has("HX-Refresh")) return location.reload();
    if (!response.ok) throw new Error(response.statusText);
    const html = await response.text();
    if (html !== shown) part.innerHTML = shown = html;
    localiseTimes();
  }, 700);
}

const [heading, progress, outputs, inputs] = ["heading", "progress", "outputs", "inputs"].map(refresher);
const charts = throttled(() => drawCharts($("#charts"), state.points), 1000);

const LINES = {
  log: (event) => event.message,
  status: (event) => `The job is now ${event.status}.`.replace(/is now (succeeded|failed)/, "has $1"),
  waiting: (event) => event.reason,
  phase: (event) => `${state.phases[event.phase]}.`,
  plan: (event) => event.first_step > 1 && `Continuing after step ${event.first_step - 1}.`,
  checkpoint: (event) => `Stored the ${event.kind} of step ${event.step}.`,
};
const REDRAWN_BY = {
  log: [],
  status: [heading, progress, outputs, inputs],
  waiting: [progress],
  phase: [progress],
  plan: [progress, charts],
  step: [progress, charts],
  checkpoint: [outputs],
  evaluation: [outputs],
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
  if (event.type === "plan") state.points = state.points.filter((point) => point.step < event.first_step);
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
charts();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", charts);
if (!state.hasEnded) {
  follow();
  // Validation's progress is not an event, as it would only clutter the job's history.
  setInterval(() => $("#activity").dataset.status === "validating" && progress(), 1000);
}
