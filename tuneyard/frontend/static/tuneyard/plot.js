// Draws one line chart as SVG. charts.css has its colours, so it follows the colour scheme without being drawn again.
import { logAxis, stepAxis, timeAxis, valueAxis } from "./axes.js";
import { count, figure } from "./format.js";

const MARGIN = { top: 8, right: 14, bottom: 22 };
const LABEL_CHARACTER_PIXELS = 7;
const LEAST_PIXELS_BETWEEN_DOTS = 14;

export function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export const valueText = ({ isShare }, value) => (isShare ? `${figure(value * 100)}%` : figure(value));

export function extent(values) {
  return [values.reduce((low, value) => Math.min(low, value), Infinity), values.reduce((high, value) => Math.max(high, value), -Infinity)];
}

// A Gaussian mean of the points on both sides, so the curve does not lag. Null where it would change nothing to see.
function smoothed(values, sigma) {
  const weights = Array.from({ length: Math.floor(3 * sigma) + 1 }, (_, gap) => Math.exp(-((gap / sigma) ** 2) / 2));
  if (sigma < 0.4) return null;
  return values.map((_, middle) => {
    let [sum, total] = [0, 0];
    const last = Math.min(values.length - 1, middle + weights.length - 1);
    for (let place = Math.max(0, middle - weights.length + 1); place <= last; place++) {
      const weight = weights[Math.abs(place - middle)];
      sum += weight * values[place];
      total += weight;
    }
    return sum / total;
  });
}

// A point that stands for several steps is drawn through its lowest and highest, so that no spike is averaged away.
function extremesOf(points) {
  return points.flatMap((point) => (point.low ? [point.low, point.high].sort((a, b) => a.x - b.x) : point));
}

function yAxisOf({ isShare, isRare, fromZero = true }, values, height, isLog) {
  const [low, high] = values.length ? extent(values) : [0, 0];
  const mostTicks = Math.max(3, Math.floor(height / 40));
  if (isShare && !isRare) return valueAxis(0, 1, mostTicks, true);
  if (isLog && low > 0 && !isShare) return logAxis(low, high, mostTicks);
  return valueAxis(fromZero ? Math.min(0, low) : low, high, mostTicks, isShare);
}

function summaryOf(chart, lines) {
  const drawn = lines.filter(({ points }) => points.length);
  if (!drawn.length) return `${chart.title}: nothing in this range`;
  const [first, last] = extent(drawn.flatMap(({ points, extremes }) => [extremes[0].x, points.at(-1).x]));
  const parts = drawn.map(({ name, points, extremes }) => {
    const [low, high, end] = [...extent(extremes.map(({ y }) => y)), points.at(-1).y].map((y) => valueText(chart, y));
    return `${chart.lines.length > 1 ? `${name} ` : ""}lowest ${low}, highest ${high}, last ${end}`;
  });
  return `${chart.title}${chart.byTime ? "" : `, steps ${count(first)} to ${count(last)}`}: ${parts.join("; ")}`;
}

// Returns the picture, a summary in words, the lines as they were cut to the range, and where values lie in pixels.
export function plot(chart, { width, height, range: [from, to], smoothing = 0, isLog = false, checkpoints = [] }) {
  const isInRange = ({ x }) => x >= from && x <= to;
  const lines = chart.lines
    .map((line) => ({ ...line, points: line.points.filter(isInRange), extremes: extremesOf(line.points).filter(isInRange) }))
    .map((line) => (line.extremes.length ? line : { ...line, extremes: line.points }));
  const [top, bottom, right] = [MARGIN.top, height - MARGIN.bottom, width - MARGIN.right];
  const values = lines.flatMap(({ points, extremes }) => [...points, ...extremes].map(({ y }) => y));
  const yAxis = yAxisOf(chart, values, bottom - top, isLog);
  const left = 8 + LABEL_CHARACTER_PIXELS * Math.max(3, ...yAxis.ticks.map(({ label }) => label.length));
  const xAxis = (chart.byTime ? timeAxis : stepAxis)(from, to, Math.max(2, Math.floor((right - left) / 70)));
  const xOf = (x) => Math.round(10 * (left + xAxis.share(x) * (right - left))) / 10;
  const yOf = (y) => Math.round(10 * (bottom - yAxis.share(y) * (bottom - top))) / 10;
  const path = (kind, points) => svg("path", { class: kind, d: `M${points.map(({ x, y }) => `${xOf(x)} ${yOf(y)}`).join("L")}` });
  const dot = (kind, r, { x, y }) => svg("circle", { class: kind, cx: xOf(x), cy: yOf(y), r });

  const grid = yAxis.ticks.flatMap(({ value, label }) => [
    svg("path", { class: "rule", d: `M${left} ${Math.round(yOf(value)) + 0.5}H${right}` }),
    svg("text", { class: "y", x: left - 6, y: yOf(value) }, label),
  ]);
  const labels = xAxis.ticks.map(({ value, label }) => {
    const x = Math.min(xOf(value), width - (LABEL_CHARACTER_PIXELS * label.length) / 2);
    return svg("text", { class: "x", x, y: height - 5 }, label);
  });
  const marks = checkpoints.filter((x) => isInRange({ x })).map((x) => svg("path", { class: "checkpoint", d: `M${xOf(x)} ${top}V${bottom - 4}l4 4-4 4-4-4 4-4` }));
  const [behind, before] = [[], []];
  for (const { tone, points, extremes } of lines.filter((line) => line.points.length)) {
    // Smoothing goes by the picture, so that curves of different lengths and densities are treated alike.
    const spacing = (xOf(points.at(-1).x) - xOf(points[0].x)) / (points.length - 1) || right - left;
    const sigma = (smoothing ** 2 * (right - left)) / 20 / Math.max(spacing, 0.5);
    const smooth = chart.isExact ? null : smoothed(points.map(({ y }) => y), sigma);
    const shown = smooth ? points.map(({ x }, place) => ({ x, y: smooth[place] })) : points;
    const dots = !smooth && (points.length === 1 || (!chart.byTime && spacing >= LEAST_PIXELS_BETWEEN_DOTS)) ? points.map((point) => dot("dot", 2.5, point)) : [];
    if (smooth || extremes.length > points.length) behind.push(svg("g", { class: `tone-${tone}` }, path("raw", extremes)));
    before.push(svg("g", { class: `tone-${tone}` }, path("line", shown), ...dots));
  }
  const ring = chart.ring && isInRange(chart.ring) ? [dot("ring", 6, chart.ring)] : [];
  const remark = isLog && !chart.isShare && values.some((y) => y <= 0) ? [svg("text", { class: "remark", x: right, y: top + 12 }, "Linear, as it reaches 0")] : [];
  const picture = svg("svg", { width, height, "aria-hidden": true }, ...grid, ...labels, ...marks, ...behind, ...before, ...ring, ...remark);
  const xAt = (pixel) => xAxis.low + Math.min(1, Math.max(0, (pixel - left) / (right - left))) * (xAxis.high - xAxis.low);
  return { picture, summary: summaryOf(chart, lines), lines, xOf, yOf, xAt, top, bottom, width };
}
