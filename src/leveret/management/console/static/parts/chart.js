// Charts of the samples that the API keeps, so one is full as soon as it is opened.
import { atLeast, clock, compact, count, rate } from "../lib/format.js";
import { t } from "../lib/i18n.js";
import { setQuery, useRoute } from "../lib/router.js";
import { useStore } from "../lib/store.js";
import { html, useLayoutEffect, useRef, useState } from "../lib/ui.js";
import { Card, Choices } from "./basics.js";
import { theme } from "./preferences.js";

const SHORTEST_SECONDS = 60;
// Each is legible on the light and on the dark background.
export const COLOURS = { blue: "#3b82f6", green: "#12a594", violet: "#a26bf0", amber: "#e08a00" };
const GRID = { stroke: "#8883", width: 1 };
const WHOLE_STEPS = Array.from({ length: 15 }, (_, n) => [1, 2, 5].map((m) => m * 10 ** n)).flat();
const RANGES = [
  ["60", t("1 min")],
  ["600", t("10 min")],
  ["3600", t("1 hour")],
];

function useRange() {
  const { range } = useRoute().query;
  return RANGES.some(([seconds]) => seconds === range) ? range : "600";
}

/** The part of a query that asks for samples of these kinds. */
export function useSamples(...kinds) {
  const age = useRange();
  const step = age === "3600" ? 30 : 5;
  return Object.fromEntries(
    kinds.flatMap((k) => [
      [`${k}_age`, age],
      [`${k}_incr`, step],
    ]),
  );
}

function pointsOf(details, isRate) {
  const samples = (details.samples ?? []).toReversed();
  if (!isRate) return samples.map(({ timestamp, sample }) => [timestamp / 1000, sample]);
  return samples.slice(1).map(({ timestamp, sample }, at) => {
    const seconds = Math.max(timestamp - samples[at].timestamp, 1) / 1000;
    return [timestamp / 1000, Math.max(sample - samples[at].sample, 0) / seconds];
  });
}

const sizeOf = (element) => ({ width: element.clientWidth, height: element.clientHeight });

function plotOptions(element, lines, formatAxis, onPoint) {
  const stroke = () => getComputedStyle(element).color;
  const axis = {
    stroke,
    font: `11px ${getComputedStyle(element).fontFamily}`,
    ticks: { show: false },
  };
  return {
    ...sizeOf(element),
    padding: [10, 22, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false } },
    scales: {
      x: { range: (_, first, last) => [Math.min(first, last - SHORTEST_SECONDS), last] },
      y: { range: (_, __, most) => [0, Math.max(most * 1.15, 4)] },
    },
    axes: [
      {
        ...axis,
        size: 26,
        space: 64,
        grid: { show: false },
        values: (_, times) => times.map((time) => clock(time * 1000)),
      },
      {
        ...axis,
        size: 54,
        grid: GRID,
        incrs: WHOLE_STEPS,
        values: (_, values) => values.map((value) => formatAxis(value)),
      },
    ],
    series: [
      {},
      ...lines.map(({ colour }) => ({
        stroke: colour,
        fill: `${colour}14`,
        width: 2,
        points: { show: false },
      })),
    ],
    hooks: { setCursor: [(plot) => onPoint(plot.cursor.idx ?? null)] },
  };
}

/** A line is {label, colour, details, value}. The legend shows the present, or what is pointed at. */
export function Chart({ title, lines, isRate, hasHour, format, formatAxis = compact }) {
  const element = useRef();
  const plot = useRef();
  const [pointed, setPointed] = useState(null);
  const series = lines.map((line) => pointsOf(line.details, isRate));
  const data = [series[0].map(([time]) => time), ...series.map((s) => s.map(([, y]) => y))];
  const at = pointed !== null && pointed < data[0].length ? pointed : null;
  const show = format ?? (isRate ? rate : count);

  useLayoutEffect(() => {
    const holder = element.current;
    plot.current = new uPlot(plotOptions(holder, lines, formatAxis, setPointed), data, holder);
    const resizing = new ResizeObserver(() => plot.current.setSize(sizeOf(holder)));
    resizing.observe(holder);
    return () => {
      resizing.disconnect();
      plot.current.destroy();
    };
  }, []);
  useLayoutEffect(() => {
    plot.current.setData(data);
  }, [lines, useStore(theme)]);

  const ranges = html`<${Choices} label=${t("Period")} value=${useRange()}
    options=${hasHour ? RANGES : RANGES.slice(0, 2)} onChange=${(range) => setQuery({ range })} />`;
  return html`
    <${Card} title=${title} actions=${ranges}>
      <dl class="legend">
        ${lines.map(
          ({ label, colour, details, value }, index) => html`
          <div>
            <dt><i style=${{ background: colour }} />${label}</dt>
            <dd>${show(at !== null ? data[index + 1][at] : isRate ? details.rate : value)}</dd>
          </div>`,
        )}
        ${at !== null && html`<time>${clock(data[0][at] * 1000)}</time>`}
      </dl>
      <div class="chart" ref=${element} role="img" aria-label=${title} />
    <//>`;
}

export const line = (figures, name, label, colour) => ({
  label,
  colour: COLOURS[colour],
  value: figures[name],
  details: figures[`${name}_details`],
});

export function RatesChart({ stats, hasHour }) {
  const lines = [
    line(stats, "publish", t("Publish"), "blue"),
    line(stats, "deliver_get", t("Deliver"), "green"),
    line(stats, "ack", t("Acknowledge"), "violet"),
    line(stats, "redeliver", t("Redeliver"), "amber"),
  ];
  return html`<${Chart} isRate title=${t("Message rates")} lines=${lines} hasHour=${hasHour} />`;
}

export function LengthsChart({ totals, hasHour }) {
  const lines = [
    line(totals, "messages_ready", t("Ready"), "amber"),
    line(totals, "messages_unacknowledged", t("Unacknowledged"), "blue"),
  ];
  return html`<${Chart} title=${t("Queued messages")} lines=${lines} hasHour=${hasHour}
    format=${(sum) => atLeast(sum, totals.queues_unknown)} />`;
}
