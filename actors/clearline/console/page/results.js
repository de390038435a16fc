// The newest results that match the filters, and older ones on request.

import { ask, byId, html, moment } from "./common.js";
import { finding, picture } from "./picture.js";

const PAGE = 24;
const grid = byId("results");
const form = byId("filters");

// Answers that come back for an earlier listing are dropped.
let listing = null;

export async function searchAgain() {
  const filters = Object.fromEntries(new FormData(form));
  filters.text = filters.text.trim();
  listing = { filters, newest: null, older: null, busy: false };
  grid.replaceChildren();
  await showOlder();
}

// The server looks at a stretch of the ledger at a time, so a rare match takes several turns.
export const showOlder = () => guarded(async (mine) => {
  const enough = grid.children.length + PAGE;
  byId("note").textContent = "Searching…";
  do {
    const found = await ask("search", { ...mine.filters, before: mine.older });
    if (mine !== listing) return;
    mine.newest ??= found.newest;
    mine.older = found.older;
    grid.append(...found.results.map(card));
  } while (mine.older && grid.children.length < enough);
});

export async function showNewer() {
  if (listing.newest === null && !listing.busy) return searchAgain();
  if (!byId("live").checked || byId("job").open) return;
  await guarded(async (mine) => {
    const found = await ask("search", { ...mine.filters, after: mine.newest });
    if (mine !== listing) return;
    // Either would leave a hole in the list: too many to fetch, or a ledger put back from a backup.
    if (found.older || found.newest < mine.newest) {
      if (found.results.length < PAGE) return searchAgain();
      grid.replaceChildren();
      mine.older = found.older;
    }
    mine.newest = found.newest;
    grid.prepend(...found.results.map(card));
    while (grid.children.length > PAGE) {
      grid.lastElementChild.remove();
      mine.older = Number(grid.lastElementChild.dataset.cursor);
    }
  });
}

// After an outage, so that images which could not be fetched are asked for again.
export function forgetResults() {
  listing = { ...listing, newest: null, busy: false };
}

async function guarded(work) {
  const mine = listing;
  if (mine.busy) return;
  mine.busy = true;
  const failure = await work(mine).catch((error) => error);
  mine.busy = false;
  if (mine !== listing) return;
  const filtered = Object.values(mine.filters).some(Boolean);
  const nothing = filtered ? "No result matches." : "No results yet.";
  byId("note").textContent = failure ? `No news: ${failure.message}` : grid.children.length ? "" : nothing;
  byId("older").hidden = !mine.older;
}

function card({ cursor, atMs, result }) {
  const { outcome } = result.decision;
  const name = result.source.relativePath;
  const link = { class: "card", href: `#${result.inferenceId}`, title: name, "data-tone": outcome, "data-cursor": cursor };
  return html("a", link,
    picture(result, 480),
    html("p", {}, html("span", { class: "badge" }, outcome), html("small", {}, finding(result))),
    html("strong", {}, name.split("/").at(-1)),
    html("p", { class: "quiet" }, html("small", {}, result.routeId), html("small", {}, moment(atMs))));
}
