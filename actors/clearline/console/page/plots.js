// Decisions, the queue and latency, over the same intervals.

import { byId, duration, html, moment, number, svg } from "./common.js";

const STACK = ["FAIL", "HOLD", "CLEAR"]; // from the floor up, where a few are easiest to see
const HEIGHT = 100;

const sum = (values) => values.reduce((total, value) => total + value, 0);
const decided = (interval) => sum(Object.values(interval.outcomes));

export function showPlots(intervals) {
  byId("plots").replaceChildren(decisions(intervals), queue(intervals), latency(intervals));
}

function decisions(intervals) {
  const top = ceiling(intervals.map(decided));
  const bars = intervals.flatMap((interval, x) => {
    let y = HEIGHT;
    return STACK.filter((outcome) => interval.outcomes[outcome]).map((outcome) => {
      const height = Math.max(1.5, (interval.outcomes[outcome] / top) * HEIGHT);
      y -= height;
      return svg("rect", { x: x + 0.12, y, width: 0.76, height, "data-tone": outcome });
    });
  });
  const words = (some) => {
    const about = some.some((interval) => interval.estimated) ? "about " : "";
    const totals = STACK.map((outcome) => [sum(some.map((each) => each.outcomes[outcome])), outcome]);
    const parts = totals.filter(([count]) => count).map(([count, outcome]) => `${number(count)} ${outcome.toLowerCase()}`);
    return about + (parts.reverse().join(" · ") || "none");
  };
  const scale = `${number(top)} per ${duration(intervals[0].endMs - intervals[0].startMs)}`;
  return plot("Decisions", intervals, scale, bars, words(intervals), (one) => words([one]));
}

function queue(intervals) {
  const values = intervals.map((interval) => interval.waiting);
  const top = ceiling(values);
  const trace = path(values, top);
  const marks = [
    svg("path", { class: "area", d: `${trace}V${HEIGHT}H0.5Z` }),
    svg("path", { class: "line", d: trace }),
  ];
  const words = (one) => `${number(one.waiting, one.waiting < 10 ? 1 : 0)} waiting, on average`;
  return plot("Queue", intervals, `${number(top)} waiting`, marks, words(intervals.at(-1)), words);
}

function latency(intervals) {
  const top = ceiling(intervals.map((interval) => interval.p95Ms ?? 0));
  const marks = [
    svg("path", { class: "line faint", d: path(intervals.map((each) => each.p95Ms), top) }),
    svg("path", { class: "line", d: path(intervals.map((each) => each.medianMs), top) }),
  ];
  const words = (one) =>
    one && one.medianMs !== null ? `median ${duration(one.medianMs)} · p95 ${duration(one.p95Ms)}` : "none";
  return plot("Latency", intervals, duration(top), marks, words(intervals.findLast(decided)), words);
}

function plot(name, intervals, scale, marks, summary, describe) {
  const reading = html("strong", {}, summary);
  const title = html("span", { class: "quiet" }, name);
  const show = (heading, words) => () => {
    title.textContent = heading;
    reading.textContent = words;
  };
  const columns = intervals.map((interval, x) => svg("rect", {
    class: "column", x, width: 1, height: HEIGHT,
    onpointerenter: show(`${name} at ${moment(interval.startMs)}`, describe(interval)),
  }));
  const frame = {
    viewBox: `0 0 ${intervals.length} ${HEIGHT}`, preserveAspectRatio: "none",
    onpointerleave: show(name, summary),
  };
  return html("figure", {},
    html("figcaption", {}, title, reading),
    html("small", { class: "quiet" }, scale),
    svg("svg", frame, marks, columns),
    html("p", { class: "quiet" }, html("small", {}, moment(intervals[0].startMs, {})), html("small", {}, "now")));
}

// A gap breaks the line, and a lone value is a dot.
function path(values, top) {
  const steps = values.map((value, x) => {
    if (value === null) return "";
    const point = `${x + 0.5},${HEIGHT * (1 - value / top)}`;
    return (values[x - 1] ?? null) === null ? `M${point}h0` : `L${point}`;
  });
  return steps.join("");
}

// A round number that no value passes.
function ceiling(values) {
  const most = Math.max(1, ...values);
  const unit = 10 ** Math.floor(Math.log10(most));
  return Math.ceil(most / unit) * unit;
}
