// Which charts a job has, in the form that charts.js draws.

const SPEED_AND_OPTIMIZER = [
  { key: "tokens_per_second", title: "Tokens/s" },
  { key: "learning_rate", title: "Learning rate" },
  { key: "grad_norm", title: "Gradient norm" },
];
const LOSS = { key: "loss", title: "Loss", fromZero: false };
const SCORES = { loss: "Held-out loss", reward: "Held-out reward", accuracy: "Held-out accuracy" };

function grpoCharts(rewards) {
  const several = rewards.length > 1;
  return [
    { key: "reward", title: "Reward", note: `The mean over each step's replies${several ? ", of the weighted sum" : ""}.` },
    ...(several ? rewards : []).map((name) => ({ key: `reward/${name}`, title: `Reward: ${name}`, note: "Before its weight." })),
    { key: "signal_share", title: "Groups with signal", isShare: true, note: "Only a group whose rewards differ teaches anything." },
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
    { key: "kl", title: "KL", note: "How far the model is from where it started." },
    { key: "sampler_gap", title: "Sampler gap", note: "vLLM's log-probabilities against the trainer's, in nats." },
    { ...LOSS, note: "Near zero is normal for GRPO. Watch the reward." },
  ];
}

const DPO = [
  LOSS,
  { key: "accuracy", title: "Accuracy", isShare: true, note: "Pairs whose chosen reply has the higher reward." },
  { key: "margin", title: "Margin", note: "The chosen reply's reward less the rejected one's." },
  {
    key: "implicit_rewards",
    title: "Rewards",
    note: "How much likelier each reply has become.",
    metrics: { chosen_reward: "chosen", rejected_reward: "rejected" },
  },
];

function methodCharts(point) {
  // A reward that failed on a whole step has no score there, but it has a share of errors.
  const names = Object.keys(point).flatMap((metric) => metric.match(/^scorer_error_share\/(.+)/)?.[1] ?? []);
  return "signal_share" in point ? grpoCharts(names.sort()) : "margin" in point ? DPO : [LOSS];
}

function scoreChart(scores, bestStep) {
  const [{ metric, rows }] = scores;
  const sign = metric === "loss" ? -1 : 1;
  const kept = scores.find((score) => score.step === bestStep);
  const best = kept ?? scores.reduce((best, score) => (sign * score.value > sign * best.value ? score : best));
  const marked = `The ring marks the best ${kept ? "checkpoint" : "score"}, at step ${best.step.toLocaleString()}.`;
  return {
    key: "score",
    title: SCORES[metric],
    note: `On ${rows.toLocaleString()} row${rows === 1 ? "" : "s"}. Step 0 is the base model. ${marked}`,
    size: "half",
    isShare: metric === "accuracy",
    fromZero: false,
    lines: [{ x: scores.map((score) => score.step), y: scores.map((score) => score.value) }],
    mark: { x: best.step, y: best.value },
  };
}

export function trainingCharts(points, scores, bestStep) {
  if (!points.length) return [];
  const x = points.map((point) => point.step);
  const [main, ...others] = [...methodCharts(points[0]), ...SPEED_AND_OPTIMIZER].map((chart) => ({
    ...chart,
    lines: Object.entries(chart.metrics ?? { [chart.key]: chart.title }).map(([metric, name]) => ({
      name,
      x,
      y: points.map((point) => point[metric] ?? null),
    })),
  }));
  if (!scores.length) return [{ ...main, size: "full" }, ...others];
  return [{ ...main, size: "half" }, scoreChart(scores.toSorted((a, b) => a.step - b.step), bestStep), ...others];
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
  const x = samples.map((sample) => new Date(sample.time * 1000));
  const line = (name, read) => ({ name, x, y: samples.map((sample) => read(sample) ?? null) });
  const gpus = [...Array(samples.reduce((most, sample) => Math.max(most, sample.gpus.length), 0)).keys()];
  return [
    ...Object.entries(GPU).map(([key, title]) => ({
      key: `gpu-${key}`,
      title,
      lines: gpus.map((gpu) => line(`GPU ${gpu}`, (sample) => sample.gpus[gpu]?.[key])),
    })),
    ...HOST.map(([key, title, metrics]) => ({
      key,
      title,
      lines: Object.entries(metrics).map(([metric, name]) => line(name, (sample) => sample.host[metric])),
    })),
  ].map((chart) => ({ ...chart, byTime: true }));
}
