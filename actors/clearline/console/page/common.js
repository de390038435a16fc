// Asking the server, making elements, and putting numbers into words.

const PATIENCE_MS = 30000; // the server gives up on its site sooner

export const byId = (id) => document.getElementById(id);

export async function ask(what, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value);
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(`api/${what}?${new URLSearchParams(given)}`, { signal }).catch(() => {
    throw Object.assign(new Error("`clearline console` has stopped, or cannot be reached"), { code: "NO_CONSOLE" });
  });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.message), { code: body.code });
  return body;
}

export async function repeat(work, restMs) {
  for (;;) {
    await work().catch(reportError);
    await new Promise((resume) => setTimeout(resume, restMs));
  }
}

// Characters that hide, or that reorder the text around them, are spelled out.
const spelled = (text) =>
  text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);

// A string becomes a text node, so users' text stays text. Children that are false are left out.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  const given = children.flat().filter(Boolean);
  element.append(...given.map((child) => (typeof child === "string" ? spelled(child) : child)));
  return element;
}

export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Leaves alone whatever has not changed, so that focus, selection and a click survive a refresh.
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

export const number = (value, digits = 0) =>
  value.toLocaleString("en", { maximumFractionDigits: digits });

export const figure = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(ms) {
  const units = [["d", 86400e3], ["h", 3600e3], ["min", 60e3], ["s", 1e3]];
  const [unit, size] = units.find(([, size]) => ms >= size) ?? ["ms", 1];
  return `${number(ms / size, ms < 10 * size ? 1 : 0)} ${unit}`;
}

export const mebibytes = (mib) => (mib < 1024 ? `${number(mib)} MiB` : `${number(mib / 1024, 1)} GiB`);

// In the browser's time zone, with the day unless it is today.
export function moment(ms, parts = { second: "2-digit" }) {
  const date = new Date(ms);
  const today = date.toDateString() === new Date().toDateString();
  const day = today ? {} : { day: "numeric", month: "short" };
  return date.toLocaleString("en-GB", { ...day, hour: "2-digit", minute: "2-digit", ...parts });
}
