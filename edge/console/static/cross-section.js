// Shows where to place a hand probe, as a rail cross-section and as text.

import { createSvgElement, h } from "./dom.js";
import { MARKER_COLOUR } from "./plot.js";

const RAIL_HEIGHT_MM = 176;
const LATERAL_OFFSET_MM = 20;
const HALF_OUTLINE = [
  [0, 0],
  [24, 1],
  [34, 7],
  [36, 16],
  [36, 38],
  [12, 47],
  [8, 60],
  [8, 135],
  [16, 150],
  [75, 164],
  [75, RAIL_HEIGHT_MM],
  [0, RAIL_HEIGHT_MM],
];
const OUTLINE = [...HALF_OUTLINE, ...HALF_OUTLINE.toReversed().map(([x, y]) => [-x, y])].join(" ");
const LATERAL_POSITIONS = {
  head_inner: [-LATERAL_OFFSET_MM, "gauge side"],
  head_outer: [LATERAL_OFFSET_MM, "field side"],
};

function findStrongestProbe(finding, probes) {
  const peaksDb = finding.peaks_db ?? finding.probes?.map(() => 0) ?? [];
  const name = finding.probes?.[peaksDb.indexOf(Math.max(...peaksDb))];
  return probes.find((probe) => probe.name === name);
}

function formatProbeAdvice(finding, probe, about) {
  if (!probe) return `Look ${finding.depth_mm.toFixed(0)} mm under the running surface.`;
  if (!probe.angle_deg) return "0° probe, on the middle of the head, straight over it.";
  const standOffMm = Math.round(finding.depth_mm * Math.tan((probe.angle_deg * Math.PI) / 180));
  const facesHigherKm = probe.direction > 0 === (about.direction !== "down");
  const directionText =
    "chainage_m" in finding
      ? `towards ${facesHigherKm ? "higher" : "lower"} km`
      : probe.direction > 0
        ? "as the trolley went"
        : "against the trolley's way";
  const skewText = LATERAL_POSITIONS[probe.role]
    ? `, turned to the ${LATERAL_POSITIONS[probe.role][1]}`
    : "";
  return `${probe.angle_deg}° probe, about ${standOffMm} mm before it, looking ${directionText}${skewText}.`;
}

export function createCrossSection(finding, probes, about) {
  const probe = findStrongestProbe(finding, probes);
  const depthMm = Math.min(finding.depth_mm, RAIL_HEIGHT_MM);
  const lateralMm = depthMm < 45 ? (LATERAL_POSITIONS[probe?.role]?.[0] ?? 0) : 0;
  const createLabel = (x, y, text, anchor) =>
    createSvgElement("text", { x, y, "text-anchor": anchor }, text);
  const drawing = createSvgElement(
    "svg",
    { viewBox: "-92 -26 184 208", role: "img", "aria-label": "The rail in cross-section" },
    createSvgElement("polygon", {
      points: OUTLINE,
      fill: "#e9edf0",
      stroke: "#55616b",
      "stroke-width": 1.5,
    }),
    createSvgElement("rect", { x: -10, y: -15, width: 20, height: 14, rx: 2, fill: "#11181f" }),
    createSvgElement("line", {
      x1: 0,
      y1: 0,
      x2: lateralMm,
      y2: depthMm,
      stroke: "#11181f",
      "stroke-dasharray": "4 3",
      "stroke-width": 1.5,
    }),
    createSvgElement("circle", { cx: lateralMm, cy: depthMm, r: 7, fill: MARKER_COLOUR }),
    createLabel(-40, -8, "gauge", "end"),
    createLabel(40, -8, "field", "start"),
    createLabel(
      90,
      Math.min(Math.max(depthMm + 5, 58), 148),
      `${finding.depth_mm.toFixed(0)} mm`,
      "end",
    ),
  );
  return h(
    "figure.section",
    drawing,
    h("figcaption", h("b", "Hand probe"), formatProbeAdvice(finding, probe, about)),
  );
}
