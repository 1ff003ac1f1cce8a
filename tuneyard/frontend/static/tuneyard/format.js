// How numbers read when a script writes them. They match the template filters of the same names.

export const count = (value) => value.toLocaleString("en-US");

export function figure(value) {
  if (typeof value !== "number") return "–";
  if (Math.abs(value) >= 100) return count(Math.round(value));
  const rounded = Number(value.toPrecision(3));
  return rounded && Math.abs(rounded) < 1e-4 ? rounded.toExponential().replace(/-(\d)$/, "-0$1") : String(rounded);
}

export const percent = (share) => (typeof share === "number" ? `${Math.round(share * 100)}%` : "–");

export function duration(time) {
  const whole = Math.max(0, Math.round(time));
  const [days, hours, minutes, seconds] = [whole / 86_400, (whole / 3600) % 24, (whole / 60) % 60, whole % 60].map(Math.floor);
  const parts = days ? { d: days, h: hours } : hours ? { h: hours, min: minutes } : { min: minutes, s: minutes < 10 && seconds };
  return Object.entries(parts).flatMap(([unit, amount]) => (amount ? `${amount} ${unit}` : [])).join(" ") || "0 s";
}
