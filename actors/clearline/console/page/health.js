// What is wrong, then the routes and the devices.

import { byId, counted, duration, html, mebibytes, moment, number, svg, update } from "./common.js";

const TONES = ["critical", "warning", "good", "idle"]; // the worst first
const MOST_ROUTES_NAMED = 6;
const OUTAGES = {
  NO_CONSOLE: "The console does not answer",
  SITE_NOT_ANSWERING: "The site does not answer",
};

const worstFirst = (a, b) => TONES.indexOf(a.tone) - TONES.indexOf(b.tone);
const groups = (items, key) => Object.values(Object.groupBy(items, key));

let latest = null;

export function showHealth(overview) {
  latest = overview;
  const { status } = overview;
  const routes = judgedRoutes(overview);
  const problems = problemsOf(status, routes);
  byId("site").textContent = status.name;
  byId("uptime").textContent = `Up ${duration(status.uptimeSecs * 1000)} · ${moment(overview.nowMs)}`;
  byId("undecided").textContent = `${counted(overview.undecided, "job")} undecided`;
  showVerdict(problems[0]?.tone ?? "good", headline(status, routes, problems), problems);
  showRoutes();
  update(byId("devices"), overview.devices.map(device));
  document.body.classList.remove("stale");
}

export function showOutage(error) {
  const problems = [{ tone: "critical", what: "reason", message: error.message, routes: [] }];
  showVerdict("critical", OUTAGES[error.code] ?? "The site is down", problems);
  byId("uptime").textContent = latest ? `Last heard from at ${moment(latest.nowMs)}` : "";
  document.body.classList.add("stale");
}

export function showRoutes() {
  if (!latest) return;
  const wanted = byId("find-route").value.trim().toLowerCase();
  const routes = judgedRoutes(latest).filter(({ id }) => id.toLowerCase().includes(wanted));
  const none = html("p", { class: "quiet" }, "No route matches.");
  update(byId("routes"), routes.length ? routes.map(routeRow) : [none]);
}

function judgedRoutes({ status, activity, nowMs }) {
  const alarms = Map.groupBy(status.alarms, (alarm) => alarm.route);
  const judged = status.instances.map((route) => {
    const { model, lastInputMs } = activity[route.id];
    const last = lastInputMs && `image ${duration(Math.max(1000, nowMs - lastInputMs))} ago`;
    const usual = [model, last].filter(Boolean).join(" · ");
    return { ...route, usual, ...condition(route, alarms.get(route.id) ?? []) };
  });
  const names = new Intl.Collator("en", { numeric: true });
  return judged.sort((a, b) => worstFirst(a, b) || names.compare(a.id, b.id));
}

function condition(route, alarms) {
  if (route.state === "DISABLED") return { tone: "idle", word: "disabled" };
  const why = route.detail ?? alarms[0]?.message;
  const critical = alarms.some((alarm) => alarm.severity === "critical");
  const tone = critical ? "critical" : why ? "warning" : "good";
  return { tone, why, word: route.paused ? "paused" : route.state.toLowerCase() };
}

// One line for each kind of trouble, however many routes have it.
function problemsOf(status, routes) {
  const alarmed = new Set(status.alarms.flatMap((alarm) => [alarm.route, alarm.message]));
  const alarms = groups(status.alarms, (alarm) => alarm.type).map((alike) => ({
    tone: alike[0].severity,
    what: alike[0].type,
    message: alike[0].message,
    routes: alike.map((alarm) => alarm.route).filter(Boolean),
  }));
  const ofSite = status.problems
    .filter((message) => !message.startsWith("route ") && !alarmed.has(message))
    .map((message) => ({ tone: "critical", what: "not ready", message, routes: [] }));
  const unalarmed = routes.filter((route) => route.why && !alarmed.has(route.id));
  const ofRoutes = groups(unalarmed, (route) => route.word).map((alike) => ({
    tone: "warning",
    what: alike[0].word,
    message: alike[0].why,
    routes: alike.map((route) => route.id),
  }));
  return [...ofSite, ...alarms, ...ofRoutes].sort(worstFirst);
}

function headline(status, routes, problems) {
  const enabled = routes.filter((route) => route.tone !== "idle");
  const troubled = enabled.filter((route) => route.why).length;
  const all = counted(enabled.length, "route");
  if (status.status === "STOPPING") return "The site is stopping";
  if (troubled) return `${number(troubled)} of ${all} ${troubled === 1 ? "needs" : "need"} attention`;
  return problems.length ? "The site needs attention" : `All is well: ${all} running`;
}

function showVerdict(tone, words, problems) {
  byId("verdict").dataset.tone = tone;
  if (byId("headline").textContent !== words) byId("headline").textContent = words;
  document.title = `${words} · ${latest?.status.name ?? "Clearline"}`;
  update(byId("problems"), problems.map(problemRow));
}

function problemRow({ tone, what, message, routes }) {
  const more = routes.length - MOST_ROUTES_NAMED;
  return html("li", { "data-tone": tone },
    html("span", { class: "badge" }, what),
    html("span", {},
      routes.slice(0, MOST_ROUTES_NAMED).map((id) => html("button", { "data-route": id }, id)),
      more > 0 && html("span", { class: "quiet" }, `and ${number(more)} more · `),
      routes.length > 1 ? `${routes[0]}: ${message}` : message));
}

function routeRow(route) {
  const queue = `${number(route.queued)} queued, ${duration(route.oldestAgeSecs * 1000)}`;
  return html("button", { class: "route", "data-tone": route.tone, "data-route": route.id },
    html("strong", { class: "dotted" }, route.id),
    html("span", { class: "quiet" }, route.queued ? queue : route.word),
    html("small", { class: route.why ? "toned" : "quiet" }, route.why ?? route.usual));
}

function device({ cell, kind, down, budgetMiB, running, residents }) {
  const held = residents.reduce((sum, resident) => sum + resident.mib, 0);
  const heading = html("p", {},
    html("strong", { class: "dotted" }, cell),
    html("span", { class: "quiet" }, running ? `${kind} · ${counted(running, "job")}` : kind));
  if (down) return html("div", { "data-tone": "critical" }, heading, html("small", { class: "toned" }, down));
  const largestFirst = residents.toSorted((a, b) => b.mib - a.mib);
  return html("div", { "data-tone": "good" },
    heading,
    svg("svg", { class: "meter", viewBox: `0 0 ${Math.max(budgetMiB, held, 1)} 1`, preserveAspectRatio: "none" },
      svg("rect", { width: held, height: 1 })),
    html("small", { class: "quiet" },
      `${counted(residents.length, "model")}, ${mebibytes(held)} of ${mebibytes(budgetMiB)}`),
    html("ul", {}, largestFirst.map(({ model, mib, loading }) =>
      html("li", {}, model, " ", html("span", { class: "quiet" }, loading ? "loading" : mebibytes(mib))))));
}
