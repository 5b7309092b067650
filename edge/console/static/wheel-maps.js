// Maps of one revolution: a polar side view, and the unrolled tread.

import { buildUrl, coalesceCalls, fetchJson } from "./api.js";
import { createSvgElement, h, setChildren } from "./dom.js";
import { computeTicks, MARKER_COLOUR } from "./plot.js";

const RADIUS = 100;
const MAP_WIDTH = 360;
const MAP_HEIGHT = 130;
const createLabel = (x, y, text, anchor = "middle") =>
  createSvgElement("text", { x, y, "text-anchor": anchor, "dominant-baseline": "middle" }, text);
const polarToCartesian = (radius, degrees) => [
  radius * Math.sin((degrees * Math.PI) / 180),
  -radius * Math.cos((degrees * Math.PI) / 180),
];

function createMarker(finding, [cx, cy], r, onSelect) {
  const element = createSvgElement("circle", {
    cx,
    cy,
    r,
    fill: "transparent",
    stroke: MARKER_COLOUR,
    "stroke-width": 1.6,
    class: "finding",
  });
  element.onclick = (event) => {
    event.stopPropagation();
    onSelect(finding);
  };
  return element;
}

function createPolarMap(href, revolution, findings, onSelect) {
  const depthToRadius = (mm) =>
    RADIUS * (1 - (mm / revolution.depth_mm) * (1 - revolution.hub_share));
  const spokes = Array.from({ length: 12 }, (_, index) => 30 * index).map((degrees) => {
    const [[x1, y1], [x2, y2]] = [
      polarToCartesian(RADIUS, degrees),
      polarToCartesian(RADIUS + 3, degrees),
    ];
    return [
      createSvgElement("line", { x1, y1, x2, y2, class: "scale" }),
      createLabel(...polarToCartesian(RADIUS + 12, degrees), `${degrees}°`),
    ];
  });
  const depths = computeTicks(0, revolution.depth_mm, 3)
    .slice(1)
    .map((mm) => [
      createSvgElement("circle", { r: depthToRadius(mm), class: "grid" }),
      createSvgElement("text", { x: 2, y: depthToRadius(mm) - 2, class: "halo" }, `${mm} mm`),
    ]);
  return createSvgElement(
    "svg",
    {
      viewBox: "-124 -120 248 240",
      class: "polar",
      role: "img",
      "aria-label": "The wheel from the side",
    },
    createSvgElement("image", {
      href,
      x: -RADIUS,
      y: -RADIUS,
      width: 2 * RADIUS,
      height: 2 * RADIUS,
    }),
    createSvgElement("circle", { r: RADIUS, class: "scale" }),
    spokes,
    depths,
    createLabel(0, 0, "Tread outside"),
    findings.map((finding) =>
      createMarker(
        finding,
        polarToCartesian(depthToRadius(finding.depth_mm), finding.angle_deg),
        7,
        onSelect,
      ),
    ),
  );
}

function createUnrolledMap(href, revolution, findings, onSelect, onPointClick) {
  const y = (channel) => ((channel + 0.5) / revolution.channels) * MAP_HEIGHT;
  const image = createSvgElement("image", {
    href,
    width: MAP_WIDTH,
    height: MAP_HEIGHT,
    preserveAspectRatio: "none",
  });
  image.onclick = ({ clientX, clientY }) => {
    const { left, top, width, height } = image.getBoundingClientRect();
    onPointClick?.(
      ((clientX - left) / width) * 360,
      Math.floor(((clientY - top) / height) * revolution.channels),
    );
  };
  const getCentreChannel = ({ channels }) => (channels[0] + channels.at(-1)) / 2;
  return createSvgElement(
    "svg",
    {
      viewBox: `-26 -16 ${MAP_WIDTH + 42} ${MAP_HEIGHT + 32}`,
      class: "unrolled",
      role: "img",
      "aria-label": "Angle against channel",
    },
    image,
    createSvgElement("rect", { width: MAP_WIDTH, height: MAP_HEIGHT, class: "scale" }),
    createLabel(-24, -9, "Channel", "start"),
    [0, 60, 120, 180, 240, 300, 360].map((degrees) =>
      createLabel(degrees, MAP_HEIGHT + 9, `${degrees}°`),
    ),
    computeTicks(0, revolution.channels - 1, 4)
      .filter(Number.isInteger)
      .map((channel) => createLabel(-3, y(channel), channel, "end")),
    findings.map((finding) =>
      createMarker(finding, [finding.angle_deg, y(getCentreChannel(finding))], 8, onSelect),
    ),
  );
}

// `onPointClick` receives the angle and the channel of a click on the unrolled tread.
export function createWheelMaps(onSelect, onPointClick) {
  const element = h("section.card.maps");
  const showMessage = (text) => setChildren(element, h("p.empty", text));
  let currentRunId = null;

  const loadMaps = coalesceCalls(async (run, findings) => {
    const revolution = await fetchJson(`runs/${run.run}/turn`).catch((error) => ({ error }));
    if (run.run !== currentRunId) return;
    if (!revolution.recorded) {
      return showMessage(
        revolution.error?.message ??
          (run.ended ? "There is no scan of this job here." : "Waiting for the wheel to turn."),
      );
    }
    const [polarUrl, unrolledUrl] = ["polar", "channels"].map((map) =>
      buildUrl(`/api/runs/${run.run}/turn/${map}.png`, {
        ended: run.ended,
        turned: revolution.turned,
      }),
    );
    setChildren(
      element,
      createPolarMap(polarUrl, revolution, findings, onSelect),
      createUnrolledMap(unrolledUrl, revolution, findings, onSelect, onPointClick),
    );
  });

  function show(run, findings) {
    if (run?.run !== currentRunId) showMessage("");
    currentRunId = run?.run;
    if (run?.verdicts.at(-1)?.test) {
      currentRunId = null;
      showMessage("A test has no map.");
    } else if (run) loadMaps(run, findings);
  }
  return { element, show };
}
