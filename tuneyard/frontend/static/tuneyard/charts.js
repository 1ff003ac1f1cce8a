// Draws line charts into a grid of cards. Plotly is large, so it loads only once there is something to draw.
import { element } from "./dom.js";

const LINE_COLOURS = ["accent", "violet", "warn", "busy", "bad", "good", "text", "muted"];
const MOST_MARKERS = 40;
const CONFIG = { displayModeBar: false, showTips: false, responsive: true };
let plotlyLoaded;

function loadPlotly() {
  const src = document.querySelector("meta[name=plotly]").content;
  plotlyLoaded ??= new Promise((onload, onerror) => document.head.append(element("script", { src, onload, onerror })));
  return plotlyLoaded.catch((error) => {
    plotlyLoaded = null;
    throw error;
  });
}

// Plotly needs plain colours, and ours depend on the colour scheme.
function colour(name) {
  const probe = document.body.appendChild(element("span"));
  probe.style.color = `var(--${name})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

function newCard({ key, title, size }) {
  const plot = element("div", { className: "chart", id: `chart-${key}`, role: "img", ariaLabel: `Chart: ${title}` });
  const heading = element("header", {}, element("h3", {}, title), element("span", { className: "legend" }));
  return element("section", { className: `card ${size ?? ""}` }, heading, element("small"), plot);
}

// Plotly reads names as markup, so the legend is ours.
function legendOf(lines) {
  if (lines.length < 2) return [];
  return lines.map(({ name }, place) => {
    const entry = element("span", {}, name);
    entry.style.setProperty("--tone", `var(--${LINE_COLOURS[place % LINE_COLOURS.length]})`);
    return entry;
  });
}

function tracesOf({ lines, mark, isShare, byTime }, colours) {
  const value = isShare ? "%{y:.1~%}" : "%{y:.4~g}";
  const traces = lines.map(({ name, x, y }, place) => ({
    x,
    y,
    name: name?.replaceAll("&", "&amp;").replaceAll("<", "&lt;"),
    mode: x.length > (byTime ? 1 : MOST_MARKERS) ? "lines" : "lines+markers",
    line: { color: colours[LINE_COLOURS[place % LINE_COLOURS.length]], width: 1.8 },
    marker: { size: 5 },
    cliponaxis: false,
    hovertemplate: lines.length > 1 ? value : `${value}<extra></extra>`,
  }));
  if (!mark) return traces;
  const marker = { size: 13, symbol: "circle-open", color: colours.text, line: { width: 2 } };
  return [...traces, { x: [mark.x], y: [mark.y], mode: "markers", marker, cliponaxis: false, hoverinfo: "skip" }];
}

function layoutOf({ key, lines, isShare, isRare, byTime, fromZero = true }, colours) {
  const axis = { gridcolor: colours.line, zeroline: false, automargin: true, ticklabelstandoff: 4 };
  const pointer = { spikethickness: 1, spikedash: "solid", spikecolor: colours.edge };
  const steps = lines[0].x;
  const byStep = { tickformat: ",d", unifiedhovertitle: { text: "Step %{x:,d}" }, dtick: steps.at(-1) - steps[0] < 8 ? 1 : undefined };
  const largest = lines.flatMap(({ y }) => y).reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const values = {
    exponentformat: largest > 1 ? "SI" : "e",
    tickformat: isShare ? ".1~%" : "",
    rangemode: fromZero ? "tozero" : "normal",
    ...((isShare && !isRare) || largest === 0 ? { range: [-0.02, 1.02], autorange: false } : { autorange: true }),
  };
  return {
    margin: { l: 8, r: 12, t: 8, b: 24 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: colours.muted, size: 11, family: "system-ui, sans-serif" },
    xaxis: { ...axis, ...pointer, showgrid: false, ...(byTime ? { type: "date", nticks: 4, tickangle: 0 } : byStep) },
    yaxis: { ...axis, ...values },
    showlegend: false,
    hovermode: "x unified",
    hoverdistance: -1,
    hoverlabel: { bgcolor: colours.card, bordercolor: colours.edge, font: { color: colours.text } },
    // Keeps the viewer's zoom while new steps arrive.
    uirevision: key,
  };
}

// A chart is {key, title, lines: [{name, x, y}]}, and may have note, size, mark, fromZero, byTime, isShare
// (drawn from 0 to 100%) and isRare (a share that needs a closer look). One with no values is left out.
export async function drawCharts(container, charts) {
  const filled = charts.filter(({ lines }) => lines.some(({ y }) => y.some((value) => value !== null)));
  if (!filled.length) return container.replaceChildren();
  await loadPlotly();
  const cards = filled.map((chart) => document.getElementById(`chart-${chart.key}`)?.parentElement ?? newCard(chart));
  const isRearranged = cards.length !== container.children.length || cards.some((card) => !card.isConnected);
  if (isRearranged) container.replaceChildren(...cards);
  const colours = Object.fromEntries([...LINE_COLOURS, "line", "edge", "card"].map((name) => [name, colour(name)]));
  for (const [place, chart] of filled.entries()) {
    const [heading, note, plot] = cards[place].children;
    heading.lastChild.replaceChildren(...legendOf(chart.lines));
    note.textContent = chart.note ?? "";
    await Plotly.react(plot, tracesOf(chart, colours), layoutOf(chart, colours), CONFIG);
    if (isRearranged) Plotly.Plots.resize(plot);
  }
}
