// A sweep's page. Like the compare page, it asks now and then, since it follows more jobs than a browser has connections.
import { Curves } from "./curves.js";
import { $, $$ } from "./dom.js";
import { comparisonCharts } from "./job-charts.js";
import { throttled } from "./pacing.js";
import { fetchPart } from "./responses.js";
import { stepCharts } from "./step-charts.js";

const REFRESH_MILLISECONDS = 3000;
const sweep = $("#sweep");
const switches = () => $$("[data-curve]", sweep);
const curves = new Map();
// What `stepCharts` fetches: the curves of the ticked trials.
const fetched = [];
const ticked = () => switches().filter((box) => box.checked);

function chartsOf() {
  const trials = ticked().map(({ value, dataset: { curve, tone, scores } }) => ({
    name: `Trial ${curve}`,
    label: curve,
    tone,
    curves: curves.get(value),
    points: JSON.parse(scores),
  }));
  const { metric, isShare } = $("#trials").dataset;
  const lines = trials.filter(({ points }) => points.length);
  const scores = { key: "rounds", title: `${metric} after each round`, isShare: isShare !== undefined, isExact: true, fromZero: false, lines };
  return [scores, ...comparisonCharts(trials).slice(0, 1)].map((chart) => ({ ...chart, size: "large" }));
}

function followTicked() {
  for (const { value } of ticked()) if (!curves.has(value)) curves.set(value, new Curves(value));
  fetched.splice(0, fetched.length, ...ticked().map(({ value }) => curves.get(value)));
}

followTicked();
const charts = stepCharts(fetched, chartsOf);
sweep.addEventListener("change", () => {
  followTicked();
  charts.load();
});

const progress = () => switches().map(({ dataset: { step, scores } }) => step + scores).join();
const refresh = throttled(async () => {
  const page = await fetchPart(location.href);
  const [before, wasTicked] = [progress(), new Map(switches().map((box) => [box.value, box.checked]))];
  htmx.swap(sweep, page, { swapStyle: "innerHTML", settleDelay: 0 }, { select: "#sweep > *" });
  for (const box of switches()) box.checked = wasTicked.get(box.value) ?? box.checked;
  followTicked();
  if (progress() !== before) charts.load();
}, REFRESH_MILLISECONDS / 2);
setInterval(() => $("[data-live]", sweep) && !document.hidden && refresh(), REFRESH_MILLISECONDS);
