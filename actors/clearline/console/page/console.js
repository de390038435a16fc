// Wires the parts of the page to the server and to each other.

import { ask, byId, html, repeat, update } from "./common.js";
import { showHealth, showOutage, showRoutes } from "./health.js";
import { showJob } from "./job.js";
import { showPlots } from "./plots.js";
import { forgetResults, searchAgain, showNewer, showOlder } from "./results.js";

const filters = byId("filters");
let up = true;
let typing;

// A tab in the background keeps only its health up to date, which its title shows.
const worthAsking = () => up && !document.hidden;

async function refreshHealth() {
  let overview;
  try {
    overview = await ask("overview");
  } catch (error) {
    up = false;
    return showOutage(error);
  }
  showHealth(overview);
  offerRoutes(overview.status.instances.map((route) => route.id));
  if (!up) {
    up = true;
    forgetResults();
    await refreshPlots();
  }
}

async function refreshPlots() {
  const span = () => byId("span").querySelector(":checked").value;
  const secs = span();
  const intervals = worthAsking() && (await ask("trend", { secs }).catch(() => null));
  if (intervals && secs === span()) showPlots(intervals);
}

// A route that has left the site file stays on offer while it is the one chosen.
function offerRoutes(ids) {
  const select = filters.elements.route;
  const chosen = select.value;
  const offered = [...new Set(["", ...ids, chosen])];
  update(select, offered.map((id) => html("option", { value: id }, id || "All routes")));
  select.value = chosen;
}

document.addEventListener("click", (event) => {
  const route = event.target.closest("[data-route]")?.dataset.route;
  if (!route) return;
  filters.elements.route.value = filters.elements.route.value === route ? "" : route;
  searchAgain();
});
filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("input", ({ target }) => {
  if (target.id === "live" && !target.checked) return;
  clearTimeout(typing);
  typing = setTimeout(searchAgain, target.name === "text" ? 250 : 0);
});
byId("older").addEventListener("click", () => {
  byId("live").checked = false;
  showOlder();
});
byId("find-route").addEventListener("input", showRoutes);
byId("span").addEventListener("input", refreshPlots);
byId("job").addEventListener("close", () => history.replaceState(null, "", location.pathname));
addEventListener("hashchange", showJob);
document.addEventListener("visibilitychange", refreshPlots);

searchAgain();
repeat(refreshHealth, 2000);
repeat(refreshPlots, 10000);
repeat(async () => worthAsking() && showNewer(), 2000);
showJob();
