// A chart's axes. Each is {low, high, ticks: [{value, label}], share(value)}, where a share runs from 0 to 1 along it.

const COMPACT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 6 });
const PLAIN = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 12 });
const CLOCK_SECONDS = [1, 5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200];
const DAY_SECONDS = 86_400;

function roundInterval(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].find((factor) => factor * power >= least) * power;
}

function multiples(interval, low, high) {
  const [first, last] = [Math.ceil(low / interval - 1e-9), Math.floor(high / interval + 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, place) => Number(((first + place) * interval).toPrecision(12)));
}

// At least two, since one alone gives no scale.
function roundValues(low, high, least) {
  const values = multiples(roundInterval(least), low, high);
  return values.length > 1 ? values : multiples(roundInterval(least / 2.5), low, high);
}

function numbered(values) {
  const isRound = values.every((value) => value % 1000 === 0) && values.some((value) => Math.abs(value) >= 10_000);
  const isTiny = values.some((value) => value && Math.abs(value) < 1e-3);
  const label = (value) => (isTiny && value ? value.toExponential() : (isRound ? COMPACT : PLAIN).format(value || 0));
  return values.map((value) => ({ value, label: label(value) }));
}

function axis(low, high, ticks, scale = (value) => value) {
  const [start, length] = [scale(low), scale(high) - scale(low)];
  return { low, high, ticks, share: (value) => (scale(value) - start) / length };
}

export function stepAxis(low, high, mostTicks) {
  if (low === high) [low, high] = [low - 1, high + 1];
  return axis(low, high, numbered(multiples(Math.max(1, roundInterval((high - low) / mostTicks)), low, high)));
}

// Of Unix seconds, with ticks at round times of the viewer's zone.
export function timeAxis(low, high, mostTicks) {
  if (low === high) [low, high] = [low - 1, high + 1];
  const least = (high - low) / mostTicks;
  const interval = CLOCK_SECONDS.find((seconds) => seconds >= least) ?? Math.ceil(least / DAY_SECONDS) * DAY_SECONDS;
  const clock = { hour: "2-digit", minute: "2-digit", second: interval < 60 ? "2-digit" : undefined, hourCycle: "h23" };
  const format = new Intl.DateTimeFormat(undefined, interval < DAY_SECONDS ? clock : { month: "short", day: "numeric" });
  const offset = new Date(low * 1000).getTimezoneOffset() * 60;
  const values = multiples(interval, low - offset, high - offset).map((value) => value + offset);
  return axis(low, high, values.map((value) => ({ value, label: format.format(value * 1000) })));
}

export function valueAxis(low, high, mostTicks, isShare) {
  const size = Math.max(Math.abs(low), Math.abs(high));
  if (high - low <= size * 1e-9) [low, high] = size ? [low - size / 10, high + size / 10] : [0, 1];
  const room = (high - low) * 0.04;
  const ticks = roundValues(low && low - room, high + room, (high - low) / mostTicks);
  const shares = ticks.map((value) => ({ value, label: `${PLAIN.format(value * 100 || 0)}%` }));
  return axis(low && low - room, high + room, isShare ? shares : numbered(ticks));
}

// For values above zero.
export function logAxis(low, high, mostTicks) {
  [low, high] = [low / 1.05, high * 1.05];
  const decades = Math.log10(high / low);
  const powers = multiples(Math.ceil(decades / mostTicks), Math.floor(Math.log10(low)), Math.log10(high));
  const factors = decades * 3 <= mostTicks + 1 ? [1, 2, 5] : [1];
  const round = powers.flatMap((power) => factors.map((factor) => Number(`${factor}e${power}`)));
  const within = round.filter((value) => value >= low && value <= high);
  const ticks = within.length > 1 ? within : roundValues(low, high, (high - low) / mostTicks);
  return axis(low, high, numbered(ticks), Math.log);
}
