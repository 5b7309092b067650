// Draws a rail B-scan: a side view with each echo projected to its reflector's position.

import {
  computeTicks,
  drawLine,
  drawText,
  GRID_COLOUR,
  MARKER_COLOUR,
  prepareCanvas,
  TEXT_COLOUR,
} from "./plot.js";
import { formatName } from "./format.js";

const LEFT_PX = 54;
const RIGHT_PX = 8;
const TOP_PX = 22;
const BOTTOM_PX = 20;
const MAX_DEPTH_MM = 205;
const DEFAULT_RAIL_HEIGHT_MM = 176;
const HEAD_MM = 45;
const FOOT_MM = 25;
const BOX_HALF_HEIGHT_MM = 14;
const BOX_MARGIN_PX = 5;
// Forward probes have warm colours and backward probes cool ones. No two differ only as red and
// green.
const COLOURS_BY_ROLE = {
  normal: [TEXT_COLOUR],
  web: ["#d55e00", "#0066cc"],
  head_straight: ["#b58900", "#00a0c0"],
  head_inner: ["#a0123c", "#4b2aa8"],
  head_outer: ["#f07ab0", "#008060"],
};

export const getProbeColours = (probes) =>
  probes.map(({ role, direction }) => COLOURS_BY_ROLE[role][direction < 0 ? 1 : 0]);

// Map between canvas pixels and rail coordinates. A mirrored scene has higher positions on the
// left.
export function createTransform(canvas, { from_mm, to_mm, isMirrored }) {
  const width = canvas.clientWidth - LEFT_PX - RIGHT_PX;
  const height = canvas.clientHeight - TOP_PX - BOTTOM_PX;
  const [leftMm, rightMm] = isMirrored ? [to_mm, from_mm] : [from_mm, to_mm];
  return {
    width,
    height,
    x: (mm) => LEFT_PX + ((mm - leftMm) / (rightMm - leftMm)) * width,
    y: (mm) => TOP_PX + (mm / MAX_DEPTH_MM) * height,
    toPositionMm: (x) => leftMm + ((x - LEFT_PX) / width) * (rightMm - leftMm),
    toDepthMm: (y) => ((y - TOP_PX) / height) * MAX_DEPTH_MM,
  };
}

// Return the chainage in metres, measured from the last post passed or else the stretch's start.
export function computeChainage({ anchors, isDescending }, mm) {
  const anchor = anchors.findLast((candidate) => candidate.position_mm <= mm) ?? anchors[0];
  return anchor?.chainage_m == null
    ? null
    : anchor.chainage_m + ((isDescending ? -1 : 1) * (mm - anchor.position_mm)) / 1000;
}

export function estimateRailHeight({ echoes, probes }) {
  const isBackWall = (depth, index) =>
    probes[echoes.probe[index]]?.role === "normal" && depth > 130 && depth < MAX_DEPTH_MM;
  const backWallDepths = (echoes.depth_mm ?? []).filter(isBackWall).sort((a, b) => a - b);
  return backWallDepths.length > 50
    ? backWallDepths[backWallDepths.length >> 1]
    : DEFAULT_RAIL_HEIGHT_MM;
}

function drawRail(context, { x, y, width, height }, scene) {
  const heightMm = estimateRailHeight(scene);
  for (const [top, bottom, shade] of [
    [0, heightMm, "#f6f7f8"],
    [0, HEAD_MM, "#e9edf0"],
    [heightMm - FOOT_MM, heightMm, "#e9edf0"],
  ]) {
    context.fillStyle = shade;
    context.fillRect(LEFT_PX, y(top), width, y(bottom) - y(top));
  }
  for (const depth of [0, heightMm]) {
    drawLine(context, "#7c8892", [LEFT_PX, y(depth)], [LEFT_PX + width, y(depth)]);
  }
  const halfOutline = [
    [9, 0],
    [9, HEAD_MM - 10],
    [2, HEAD_MM],
    [2, heightMm - FOOT_MM],
    [12, heightMm - 8],
    [12, heightMm],
  ];
  const outline = [
    ...halfOutline,
    ...halfOutline.toReversed().map(([xPx, depth]) => [-xPx, depth]),
    halfOutline[0],
  ];
  drawLine(context, "#7c8892", ...outline.map(([xPx, depth]) => [14 + xPx, y(depth)]));
  for (const depth of computeTicks(0, MAX_DEPTH_MM - 8, Math.max(height / 32, 2))) {
    drawText(context, depth, LEFT_PX - 4, y(depth), "right");
  }
  drawText(context, "mm", LEFT_PX - 4, TOP_PX - 13, "right");

  const centreMm = (scene.from_mm + scene.to_mm) / 2;
  const centreChainageM = computeChainage(scene, centreMm);
  const directionSign = centreChainageM != null && scene.isDescending ? -1 : 1;
  const toMetres = (mm) =>
    (centreChainageM ?? centreMm / 1000) + (directionSign * (mm - centreMm)) / 1000;
  for (const tickM of computeTicks(toMetres(scene.from_mm), toMetres(scene.to_mm), width / 95)) {
    const xPx = x(centreMm + directionSign * (tickM - toMetres(centreMm)) * 1000);
    drawLine(context, GRID_COLOUR, [xPx, TOP_PX], [xPx, TOP_PX + height + 4]);
    const text =
      centreChainageM == null
        ? `${tickM.toFixed(2)} m`
        : (tickM / 1000).toFixed(scene.to_mm - scene.from_mm < 1200 ? 5 : 4);
    if (xPx > LEFT_PX + 22 && xPx < LEFT_PX + width - 22) {
      drawText(context, text, xPx, TOP_PX + height + 12);
    }
  }
  if (centreChainageM != null) drawText(context, "km", LEFT_PX - 12, TOP_PX + height + 12, "right");
}

function drawUntested(context, { x, height }, { untested = [] }) {
  for (const interval of untested) {
    const [left, right] = [x(interval.from_mm), x(interval.to_mm)]
      .sort((a, b) => a - b)
      .map((xPx) => Math.min(Math.max(xPx, 0), 9999));
    context.fillStyle = "#ffd40055";
    context.fillRect(left, TOP_PX, right - left, height);
    for (let xPx = left; xPx < right; xPx += 12) {
      drawLine(context, "#b58900", [xPx, TOP_PX + 8], [Math.min(xPx + 8, right), TOP_PX]);
    }
  }
}

function drawEchoes(context, { x, y, width }, { echoes, probes, hiddenProbes, from_mm, to_mm }) {
  const colours = getProbeColours(probes);
  const size = Math.min(Math.max((2.5 * width) / (to_mm - from_mm), 2), 6);
  echoes.x_mm?.forEach((mm, index) => {
    if (hiddenProbes?.has(echoes.probe[index])) return;
    const isAboveThreshold = echoes.db[index] >= 0;
    const sizePx = isAboveThreshold && echoes.probe[index] ? size + 1 : size;
    Object.assign(context, {
      fillStyle: colours[echoes.probe[index]] ?? TEXT_COLOUR,
      globalAlpha: isAboveThreshold ? 1 : 0.35,
    });
    context.fillRect(x(mm) - sizePx / 2, y(echoes.depth_mm[index]) - sizePx / 2, sizePx, sizePx);
  });
  context.globalAlpha = 1;
}

export function getFindingBox({ x, y }, feature) {
  const ends = [-1, 1].map((sign) =>
    x(feature.position_mm + (sign * (feature.extent_mm ?? 40)) / 2),
  );
  const [left, top] = [
    Math.min(...ends) - BOX_MARGIN_PX,
    y(feature.depth_mm - BOX_HALF_HEIGHT_MM) - BOX_MARGIN_PX,
  ];
  return [
    left,
    top,
    Math.max(...ends) + BOX_MARGIN_PX - left,
    y(feature.depth_mm + BOX_HALF_HEIGHT_MM) + BOX_MARGIN_PX - top,
  ];
}

// Labels are drawn in a row above the rail, so that they never cover an echo.
function drawLabels(context, transform, features, selectedId) {
  const placedLabels = [];
  const getPriority = (feature) =>
    feature.id === selectedId ? 0 : ({ alarm: 1, indication: 2 }[feature.event] ?? 3);
  for (const feature of features.toSorted((a, b) => getPriority(a) - getPriority(b))) {
    const text = feature.text ?? formatName(feature.class);
    const xPx = transform.x(feature.position_mm);
    const isFlaw = feature.event !== "landmark";
    const halfWidthPx = Math.min(context.measureText(text).width, 200) / 2 + 4;
    const centrePx = Math.min(
      Math.max(xPx, LEFT_PX + halfWidthPx),
      LEFT_PX + transform.width - halfWidthPx,
    );
    if (xPx < LEFT_PX || xPx > LEFT_PX + transform.width) continue;
    drawLine(context, isFlaw ? MARKER_COLOUR : TEXT_COLOUR, [xPx, TOP_PX - 6], [xPx, TOP_PX]);
    if (
      placedLabels.some(
        ([b, otherHalfWidthPx]) => Math.abs(b - centrePx) < otherHalfWidthPx + halfWidthPx,
      )
    ) {
      continue;
    }
    placedLabels.push([centrePx, halfWidthPx]);
    Object.assign(context, {
      textAlign: "center",
      fillStyle: isFlaw ? MARKER_COLOUR : TEXT_COLOUR,
    });
    context.fillText(text, centrePx, TOP_PX - 13, 200);
  }
}

export function drawScan(canvas, scene) {
  const { context } = prepareCanvas(canvas);
  const transform = createTransform(canvas, scene);
  if (transform.width <= 0 || transform.height <= 0) return;
  const features = scene.features.filter(
    (feature) =>
      feature.position_mm + (feature.extent_mm ?? 0) > scene.from_mm &&
      feature.position_mm - (feature.extent_mm ?? 0) < scene.to_mm,
  );
  drawRail(context, transform, scene);
  drawLabels(context, transform, features, scene.selectedId);
  context.save();
  context.beginPath();
  context.rect(LEFT_PX, TOP_PX - 3, transform.width, transform.height + 3);
  context.clip();
  drawUntested(context, transform, scene);
  drawEchoes(context, transform, scene);
  for (const feature of features.filter((feature) => feature.event !== "landmark")) {
    context.setLineDash(feature.event === "alarm" ? [] : [4, 3]);
    Object.assign(context, {
      strokeStyle: MARKER_COLOUR,
      lineWidth: feature.id === scene.selectedId ? 2.5 : 1,
    });
    context.strokeRect(...getFindingBox(transform, feature));
  }
  context.restore();
  canvas.dataset.shows = `${Math.round(scene.from_mm)} ${Math.round(scene.to_mm)} ${scene.echoes.x_mm?.length ?? 0}`;
}
