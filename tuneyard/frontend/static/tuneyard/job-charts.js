// Which charts a job has, in the form that charts.js draws.
import { count } from "./format.js";

const TONES = 8;
const SPEED_AND_OPTIMIZER = [
  { key: "tokens_per_second", title: "Tokens/s" },
  { key: "learning_rate", title: "Learning rate", isExact: true },
  { key: "grad_norm", title: "Gradient norm" },
];
const LOSS = { key: "loss", title: "Loss", fromZero: false };
const KL = { key: "kl", title: "KL", note: "How far the model is from where it started." };
const SCORES = { loss: "Held-out loss", reward: "Held-out reward", accuracy: "Held-out accuracy" };

function grpoCharts(rewards) {
  const several = rewards.length > 1;
  return [
    { key: "reward", title: "Reward", fromZero: false, note: `The mean over each step's replies${several ? ", of the weighted sum" : ""}.` },
    ...(several ? rewards : []).map((name) => ({ key: `reward/${name}`, title: `Reward: ${name}`, note: "Before its weight." })),
    { key: "signal_share", title: "Groups with signal", isShare: true, note: "Only a group whose rewards differ teaches anything." },
    { key: "redrawn_share", title: "Groups drawn again", isShare: true, isRare: true, note: "In place of those with no signal." },
    { key: "solved_share", title: "Prompts solved", isShare: true, isRare: true, note: "They are drawn no more." },
    { key: "turns", title: "Turns in an episode" },
    { key: "tool_calls", title: "Tool calls in an episode" },
    { key: "cut_off_share", title: "Replies cut off", isShare: true, note: "They reached the longest reply allowed." },
    {
      key: "scorer_error_share",
      title: "Scorer errors",
      isShare: true,
      isRare: true,
      note: "Errors and time-outs, apart from wrong answers.",
      metrics: several ? Object.fromEntries(rewards.map((name) => [`scorer_error_share/${name}`, name])) : undefined,
    },
    { key: "reply_tokens", title: "Reply length, in tokens" },
    KL,
    { key: "sampler_gap", title: "Sampler gap", note: "vLLM's log-probabilities against the trainer's, in nats." },
    { ...LOSS, note: "Near zero is normal for GRPO. Watch the reward." },
  ];
}

const PREFERENCE_CHARTS = [
  LOSS,
  { key: "accuracy", title: "Accuracy", isShare: true, note: "How often a chosen reply has a higher reward than a rejected one." },
  { key: "margin", title: "Margin", note: "The chosen replies' reward less the rejected ones'." },
  {
    key: "implicit_rewards",
    title: "Rewards",
    note: "How much likelier each reply has become.",
    metrics: { chosen_reward: "chosen", rejected_reward: "rejected" },
  },
  KL,
];

// The method's own chart comes first.
function methodCharts(metrics) {
  // A reward that failed on a whole step has no score there, but it has a share of errors.
  const names = [...metrics.keys()].flatMap((metric) => metric.match(/^scorer_error_share\/(.+)/)?.[1] ?? []);
  if (metrics.has("signal_share")) return grpoCharts(names.sort());
  return metrics.has("chosen_reward") || metrics.has("rejected_reward") ? PREFERENCE_CHARTS : [LOSS];
}

const byStep = (scores) => [...scores.values()].sort((a, b) => a.step - b.step);
const scorePoint = ({ step, value }) => ({ x: step, y: value });

function scoreChart(metric, lines) {
  return { key: `score-${metric}`, title: SCORES[metric], isShare: metric === "accuracy", isExact: true, fromZero: false, lines };
}

function ringedScoreChart(scores, bestStep) {
  const [{ metric, rows }] = scores;
  const sign = metric === "loss" ? -1 : 1;
  const kept = scores.find((score) => score.step === bestStep);
  const best = kept ?? scores.reduce((best, score) => (sign * score.value > sign * best.value ? score : best));
  const marked = `The ring marks the best ${kept ? "checkpoint" : "score"}, at step ${count(best.step)}.`;
  return {
    ...scoreChart(metric, [{ name: SCORES[metric], tone: 0, points: scores.map(scorePoint) }]),
    note: `On ${count(rows)} row${rows === 1 ? "" : "s"}. Step 0 is the base model. ${marked}`,
    ring: scorePoint(best),
  };
}

export function trainingCharts({ metrics, scores }, bestStep) {
  const [main, ...others] = [...methodCharts(metrics), ...SPEED_AND_OPTIMIZER].map((chart) => ({
    ...chart,
    lines: Object.entries(chart.metrics ?? { [chart.key]: chart.title }).map(([metric, name], place) => ({
      name,
      tone: place % TONES,
      points: metrics.get(metric) ?? [],
    })),
  }));
  if (!scores.size) return [{ ...main, size: "full" }, ...others];
  return [{ ...main, size: "large" }, { ...ringedScoreChart(byStep(scores), bestStep), size: "large" }, ...others];
}

// Each of `jobs` is {name, label, tone, curves}, and has one line in each chart of a metric that it has.
export function comparisonCharts(jobs) {
  const linesOf = (pointsOf) => jobs.map((job) => ({ ...job, points: pointsOf(job.curves) })).filter(({ points }) => points.length);
  const ofMethods = jobs.filter(({ curves }) => curves.metrics.size).map(({ curves }) => methodCharts(curves.metrics));
  const overlaid = (chart) => ({ ...chart, note: null, lines: linesOf(({ metrics }) => metrics.get(chart.key) ?? []) });
  const scored = Object.keys(SCORES).map((metric) =>
    scoreChart(metric, linesOf(({ scores }) => byStep(scores).filter((score) => score.metric === metric).map(scorePoint))),
  );
  const leading = [...ofMethods.map(([main]) => overlaid(main)), ...scored].filter(({ lines }) => lines.length);
  const distinct = (charts) => charts.filter(({ key }, place) => charts.findIndex((chart) => chart.key === key) === place);
  const size = distinct(leading).length > 1 ? "large" : "full";
  return distinct([...leading.map((chart) => ({ ...chart, size })), ...[...ofMethods.flat(), ...SPEED_AND_OPTIMIZER].map(overlaid)]);
}

const GPU = {
  utilization_percent: "GPU utilisation, %",
  memory_gib: "GPU memory, GiB",
  power_watts: "GPU power, W",
  clock_mhz: "GPU clock, MHz",
  temperature_celsius: "GPU temperature, °C",
};
const HOST = [
  ["cpu", "CPU, %", { cpu_percent: "CPU" }],
  ["ram", "RAM, GiB", { ram_gib: "RAM" }],
  ["disk", "Disk, MiB/s", { disk_read_mib_s: "read", disk_write_mib_s: "written" }],
  ["network", "Network, MiB/s", { network_in_mib_s: "in", network_out_mib_s: "out" }],
];

export function machineCharts(samples) {
  const line = (name, place, read) => ({
    name,
    tone: place % TONES,
    points: samples.map((sample) => ({ x: sample.time, y: read(sample) })).filter(({ y }) => y !== undefined),
  });
  const gpus = [...Array(samples.reduce((most, sample) => Math.max(most, sample.gpus.length), 0)).keys()];
  return [
    ...Object.entries(GPU).map(([key, title]) => ({
      key: `gpu-${key}`,
      title,
      lines: gpus.map((gpu) => line(`GPU ${gpu}`, gpu, (sample) => sample.gpus[gpu]?.[key])),
    })),
    ...HOST.map(([key, title, metrics]) => ({
      key,
      title,
      lines: Object.entries(metrics).map(([metric, name], place) => line(name, place, (sample) => sample.host[metric])),
    })),
  ].map((chart) => ({ ...chart, byTime: true }));
}
