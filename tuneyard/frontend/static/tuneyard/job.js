// Keeps the job page live. Steps, scores and log lines come whole in the stream; rarer events fetch the parts they change.
import { api } from "./api.js";
import { ChartGrid } from "./charts.js";
import { Curves } from "./curves.js";
import { $, $$, onClick } from "./dom.js";
import { machineCharts, trainingCharts } from "./job-charts.js";
import { addLine, catchUp, showLines } from "./job-log.js";
import { progressFacts, showProgress } from "./job-progress.js";
import { follow } from "./job-stream.js";
import { throttled, whenSeen } from "./pacing.js";
import { fetchPart } from "./responses.js";
import { stepCharts } from "./step-charts.js";

const SLOW_PARTS_MILLISECONDS = 15_000;
// After a longer absence, fetching the page's parts again is quicker than replaying the events.
const MOST_REPLAYED = 2000;
const state = JSON.parse($("#job-state").textContent);

const shownHtml = new Map();
async function refresh(name, isWanted = () => true) {
  const part = $(`#job-${name}`);
  // A viewer has no playground, and an interactive run's settings never change.
  if (!part?.dataset.url) return;
  const html = await fetchPart(part.dataset.url);
  if (html === shownHtml.get(name) || !isWanted()) return;
  shownHtml.set(name, html);
  // Unlike innerHTML, this keeps the focus and sets up the new part's buttons.
  htmx.swap(part, html, { swapStyle: "innerHTML" });
}

const refresher = (name, then) => throttled(() => refresh(name).then(then), 700);

const curves = new Curves(state.id);
const charts = stepCharts(
  [curves],
  () => trainingCharts(curves, parseInt($("#weights").dataset.bestStep, 10)),
  () => $$("[data-checkpoint-step]").map((row) => Number(row.dataset.checkpointStep)),
);

let samples = [];
let machineNumber = 1;
const machineGrid = new ChartGrid($("#machine .charts"), (range) => machineGrid.draw(machineCharts(samples), { range }));
const machine = whenSeen(
  $("#machine"),
  throttled(async () => {
    await refresh("machines");
    samples = (await api("GET", `jobs/${state.id}/machine?machine=${machineNumber}`)).results;
    const before = $("#machine").getBoundingClientRect();
    $("#machine-status").hidden = samples.length > 0;
    machineGrid.draw(machineCharts(samples), machineGrid.view);
    // The first charts must not push the log away from a reader who has gone past them.
    if (before.top < 0) scrollBy(0, $("#machine").getBoundingClientRect().bottom - before.bottom);
  }, 1000),
);

onClick("[data-machine]", (button) => {
  machineNumber = $("#machine-number").textContent = button.dataset.machine;
  machine();
});
onClick("[data-search-log]", (button) => {
  $("#log-search").value = button.dataset.searchLog;
  $("#log-search").dispatchEvent(new Event("input"));
  $("#job-log").scrollIntoView();
});
$("#machines-dialog form")?.addEventListener("submit", async (event) => {
  event.preventDefault();
  try {
    await api("POST", `jobs/${state.id}/resume?machines=${event.target.elements.machines.value}`);
    location.reload();
  } catch (error) {
    Object.assign($("#machines-dialog [role=alert]"), { textContent: error.message, hidden: false });
  }
});

// New steps must not replace the replies that someone is reading.
let isBrowsingRollouts = false;
const rollouts = whenSeen(
  $("#job-rollouts"),
  throttled(() => isBrowsingRollouts || refresh("rollouts", () => !isBrowsingRollouts), 1000),
);
function rolloutsUnlessRead() {
  const { top, bottom } = $("#job-rollouts").getBoundingClientRect();
  if ($("#rollouts[data-empty]") || ($("#rollouts") && (bottom < 0 || top > innerHeight))) rollouts();
}
$("#job-rollouts").addEventListener("htmx:beforeRequest", ({ target }) => {
  isBrowsingRollouts = target.id !== "rollouts-latest";
  shownHtml.delete("rollouts");
});

const [heading, verdict, choices, inputs] = ["heading", "verdict", "choices", "inputs"].map((name) => refresher(name));
const progress = refresher("progress", () => showProgress());
const outputs = refresher("outputs", charts.draw);
function weights() {
  for (const part of [choices, outputs]) {
    part();
    // Surplus checkpoints are deleted a moment later, with no event.
    setTimeout(part, SLOW_PARTS_MILLISECONDS);
  }
}
const EVERY_PART = [heading, progress, verdict, rollouts, machine, weights, inputs];
const CHANGED_BY = {
  status: EVERY_PART,
  waiting: [heading, progress],
  phase: [progress],
  plan: [progress, verdict, charts.load, rollouts],
  checkpoint: [weights],
  evaluation: [verdict],
  tracker: [heading],
};

function onEvent(event) {
  if (event.type === "log") return addLine({ ...event, text: event.message });
  if (event.type === "step") showProgress(event);
  if (event.type === "step" || event.type === "score") {
    curves.add(event);
    return curves.isCrowded ? charts.load() : charts.draw();
  }
  catchUp(event.number - 1);
  for (const part of CHANGED_BY[event.type] ?? []) part();
}

async function resume(after) {
  await refresh("progress");
  showProgress();
  const lastEvent = Number(progressFacts().lastEvent);
  if (lastEvent - after <= MOST_REPLAYED) return after;
  for (const part of [...EVERY_PART, charts.load]) part();
  catchUp(after);
  return lastEvent;
}

function onConnection(error) {
  const notice = $("#connection");
  const lost = "This page is cut off from the server, and is trying again. The job goes on, and the page will catch up.";
  const said = {
    401: "You are signed out, or no longer in this team, so this page has stopped. Sign in again in another tab.",
    404: "This job has been deleted.",
  };
  notice.textContent = error ? (said[error.status] ?? lost) : "";
}

// For what changes without an event.
function whileStatus(status, milliseconds, update) {
  setInterval(() => progressFacts().status === status && !document.hidden && update(), milliseconds);
}

function markSection() {
  const links = $$(".sections a").filter((link) => link.offsetParent);
  const isAtEnd = scrollY > 0 && scrollY + innerHeight >= document.documentElement.scrollHeight - 2;
  const passed = links.filter((link) => isAtEnd || $(link.hash).getBoundingClientRect().top < 120);
  for (const link of links) link.ariaCurrent = link === (passed.at(-1) ?? links[0]) ? "location" : null;
}

showLines(state.log);
machine();
markSection();
addEventListener("scroll", markSection, { passive: true });
// An attempt ends a while after its job was cancelled or paused, with no event.
setInterval(() => $("[data-stopping]") && !document.hidden && inputs(), 2000);
if (!state.hasEnded) {
  follow(state.id, state.lastEvent, { onEvent, onConnection, resume });
  whileStatus("validating", 2000, progress);
  whileStatus("queued", 10_000, progress);
  whileStatus("running", SLOW_PARTS_MILLISECONDS, machine);
  whileStatus("running", SLOW_PARTS_MILLISECONDS, rolloutsUnlessRead);
}
