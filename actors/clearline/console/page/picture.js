// A result's image, under what the model saw in it.

import { figure, html, svg } from "./common.js";

const RETRY_MS = 1500; // a file that has just been decided may be on its way to the archive
const MOST_CAPTIONS = 12;

export function picture(result, side, captioned = false) {
  const address = `api/image?${new URLSearchParams({ id: result.inferenceId, side })}`;
  const image = html("img", { src: address, alt: "", loading: "lazy" });
  const frame = html("div", { class: "picture" }, image);
  image.onload = () => frame.append(overlay(result.outputs ?? {}, image, captioned));
  image.onerror = () => {
    image.onerror = async () => frame.replaceChildren(html("small", {}, await whyNot(address)));
    setTimeout(() => frame.isConnected && (image.src = address), RETRY_MS);
  };
  return frame;
}

async function whyNot(address) {
  const body = await fetch(address).then((response) => response.json()).catch(() => ({}));
  return `No image: ${body.message ?? "it could not be fetched"}`;
}

// The view box has the image's shape, so both are fitted into the frame alike.
function overlay({ detections = [], segments = {}, anomaly }, image, captioned) {
  const { naturalWidth: width, naturalHeight: height } = image;
  const region = ([x, y, w, h], kind) =>
    svg("rect", { class: kind, x: x * width, y: y * height, width: w * width, height: h * height });
  const size = Math.max(width, height) / 40;
  const caption = ([x, y], words) => svg("text",
    { x: x * width, y: Math.max(size, y * height - size / 2), "font-size": size, "stroke-width": size / 5 },
    words);
  const findings = [
    ...detections.map(({ box, label, score }) => [box, "box", `${label} ${figure(score)}`]),
    ...Object.entries(segments).map(([label, { bbox }]) => [bbox, "segment", label]),
    [anomaly?.summary?.bbox, "heat", anomaly && `score ${figure(anomaly.score)}`],
  ].filter(([box]) => box);
  return svg("svg", { viewBox: `0 0 ${width} ${height}` },
    findings.map(([box, kind]) => region(box, kind)),
    captioned && findings.slice(0, MOST_CAPTIONS).map(([box, , words]) => caption(box, words)));
}

// What was found, in a few words.
export function finding({ outputs, error }) {
  if (error) return error.code;
  if (!outputs) return "";
  const { family, classes = [], detections = [], segments = {}, anomaly } = outputs;
  if (anomaly) return `score ${figure(anomaly.score)}`;
  if (family === "classification") return classes.map((each) => `${each.label} ${figure(each.score)}`).join(", ");
  const found = [
    ...[...Map.groupBy(detections, (each) => each.label)].map(([label, alike]) => `${alike.length} ${label}`),
    ...Object.entries(segments).filter(([, { pixels }]) => pixels)
      .map(([label, { fraction }]) => `${label} ${figure(fraction * 100)}%`),
  ];
  return found.join(", ") || "nothing found";
}
