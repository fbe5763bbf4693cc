// Formats numbers, sizes and times for display.
import { locale, t, visible } from "./i18n.js";

const numbers = (options) => new Intl.NumberFormat(locale, options).format;
const whole = numbers({ maximumFractionDigits: 0 });
const tenths = numbers({ maximumFractionDigits: 1 });
const moments = new Intl.DateTimeFormat(locale, { dateStyle: "medium", timeStyle: "long" });

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const TIME_UNITS = { day: 86_400_000, hour: 3_600_000, minute: 60_000, second: 1000 };

// The API gives null for a figure that it cannot know, such as that of a queue that is down.
const orUnknown = (format) => (value) => (value === null ? t("Unknown") : format(value ?? 0));

export const count = orUnknown(whole);
/** A sum that leaves out the messages of `unknown` queues. */
export const atLeast = (sum, unknown) =>
  unknown ? (sum ? `≥ ${whole(sum)}` : count(null)) : whole(sum);
export const compact = numbers({ notation: "compact", maximumSignificantDigits: 3 });
export const rate = orUnknown((value) =>
  t("{amount}/s", { amount: (Math.abs(value) < 100 ? tenths : whole)(value) }),
);
export const byteRate = (value) => t("{amount}/s", { amount: bytes(value) });
export const clock = new Intl.DateTimeFormat(locale, { timeStyle: "medium", hourCycle: "h23" })
  .format;

export function moment(ms) {
  const date = new Date(Number(ms));
  return Number.isNaN(date.getTime()) ? String(ms) : moments.format(date);
}

export const bytes = orUnknown((value) => {
  const size = Number(value);
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), BYTE_UNITS.length - 1);
  return `${(power ? tenths : whole)(size / 1024 ** power)} ${BYTE_UNITS[power]}`;
});

/** Formats a duration in its two largest units. */
export function duration(value) {
  const inUnit = (amount, unit) => numbers({ style: "unit", unit })(amount);
  let rest = Number(value);
  if (rest < 60_000)
    return rest < 1000 ? inUnit(rest, "millisecond") : inUnit(rest / 1000, "second");
  const parts = [];
  for (const [unit, size] of Object.entries(TIME_UNITS)) {
    if (rest >= size || parts.length) parts.push([Math.floor(rest / size), unit]);
    rest %= size;
  }
  const shown = parts.slice(0, 2).filter(([amount]) => amount);
  return shown.map((part) => inUnit(...part)).join(" ");
}

export const roughDuration = (ms) => duration(Math.max(Math.round(ms / 1000), 1) * 1000);
export const yesOrNo = (flag) => (flag ? t("Yes") : t("No"));
export const exchangeLabel = (name) => (name ? visible(name) : t("(default)"));
