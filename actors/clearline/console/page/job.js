// One job: its image, its result and its history. The page's address names it, to be passed on.

import { ask, byId, duration, figure, html, moment, number } from "./common.js";
import { finding, picture } from "./picture.js";

const STAGES = { queue: "queue", modelLoad: "load", preprocess: "prepare", inference: "run" };

export async function showJob() {
  const id = location.hash.slice(1);
  if (!id) return byId("job").close();
  const parts = await ask("job", { id }).then(story, (error) => [html("h2", {}, error.message)]);
  if (location.hash.slice(1) !== id) return;
  byId("job-body").replaceChildren(...parts);
  byId("job").showModal();
}

function story({ job, history, results, location }) {
  const result = results.at(-1);
  const outcome = result?.decision.outcome;
  const facts = {
    ...(result && factsOf(result)),
    State: job.state,
    Route: job.route,
    Model: `${job.model.id}@${job.model.version}`,
    Capture: job.source.captureId,
    File: `${location}, ${number(job.source.bytes)} bytes`,
    "SHA-256": job.source.sha256,
    Job: job.inferenceId,
  };
  const rows = Object.entries(facts).filter(([, value]) => value);
  const precisely = { second: "2-digit", fractionalSecondDigits: 3 };
  return [
    html("h2", { "data-tone": outcome ?? "idle" },
      html("span", { class: "badge" }, outcome ?? "undecided"), " ", job.source.relativePath),
    html("div", {},
      picture(result ?? job, 1280, true),
      html("ol", { "aria-label": "History" }, history.map(({ atMs, what }) =>
        html("li", {}, html("span", { class: "quiet" }, moment(atMs, precisely)), html("span", {}, what))))),
    html("dl", {}, rows.flatMap(([name, value]) => [html("dt", { class: "quiet" }, name), html("dd", {}, value)])),
  ];
}

function factsOf(result) {
  const { decision, error, model, timingsMs, outputs } = result;
  const stages = Object.entries(STAGES).filter(([stage]) => timingsMs[stage]);
  const limit = outputs?.anomaly ? `, threshold ${figure(outputs.anomaly.threshold)}` : "";
  return {
    Found: outputs && finding(result) + limit + (outputs.truncated ? " (cut short)" : ""),
    Error: error && `${error.code}: ${error.message}`,
    "Decided by": decision.rule,
    Time: [duration(timingsMs.total), ...stages.map(([stage, word]) => `${word} ${duration(timingsMs[stage])}`)].join(" · "),
    "Ran on": [model.gpu?.class, ...model.providers].filter(Boolean).join(", "),
  };
}
