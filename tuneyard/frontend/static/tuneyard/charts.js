// The job page's charts. Plotly is large, so it loads only once there is something to draw.
import { element } from "./dom.js";

const SFT = { loss: "Loss", tokens_per_second: "Tokens/s", learning_rate: "Learning rate", grad_norm: "Gradient norm" };
const GRPO = {
  reward: "Reward",
  signal_share: "Share of groups whose rewards differ",
  cut_off_share: "Share of replies cut off",
  reply_tokens: "Reply length, in tokens",
  tokens_per_second: "Tokens/s",
  learning_rate: "Learning rate",
  grad_norm: "Gradient norm",
};

function loadPlotly(src) {
  return new Promise((onload, onerror) => document.head.append(element("script", { src, onload, onerror })));
}

// Plotly needs plain colours, and ours depend on the colour scheme.
function colour(name) {
  const probe = document.body.appendChild(element("span"));
  probe.style.color = `var(--${name})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

export async function drawCharts(container, points) {
  if (!points.length && !container.children.length) return;
  if (!window.Plotly) await loadPlotly(container.dataset.plotly);
  if (!container.children.length) {
    for (const [metric, title] of Object.entries("reward" in points[0] ? GRPO : SFT)) {
      const chart = element("div", { className: "chart", id: `chart-${metric}`, role: "img", ariaLabel: `${title} by step` });
      chart.dataset.metric = metric;
      container.append(element("section", { className: "card" }, element("h2", {}, title), chart));
    }
  }
  const [line, text, grid] = ["accent", "muted", "line"].map(colour);
  const x = points.map((point) => point.step);
  for (const chart of container.querySelectorAll(".chart")) {
    const { metric } = chart.dataset;
    const trace = {
      x,
      y: points.map((point) => point[metric] ?? null),
      mode: points.length > 40 ? "lines" : "lines+markers",
      line: { color: line, width: 1.8 },
      marker: { size: 5 },
      hovertemplate: "Step %{x}: %{y:.4~g}<extra></extra>",
    };
    const axis = { gridcolor: grid, zeroline: false, automargin: true };
    const layout = {
      margin: { l: 8, r: 8, t: 8, b: 24 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { color: text, size: 11, family: "system-ui, sans-serif" },
      xaxis: { ...axis, showgrid: false, tickformat: ",d", dtick: x.length < 8 ? 1 : undefined },
      yaxis: { ...axis, exponentformat: "e", rangemode: metric === "loss" ? "normal" : "tozero" },
      hovermode: "x",
      // Keeps the viewer's zoom while new steps arrive.
      uirevision: metric,
    };
    Plotly.react(chart, [trace], layout, { displayModeBar: false, responsive: true });
  }
}
