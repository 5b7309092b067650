// The wheel viewer: one channel between its neighbours, and the A-scan at the cursor.

import { coalesceCalls, fetchJson } from "./api.js";
import { h } from "./dom.js";
import { createBoxTool } from "./missed-flaw.js";
import {
  bindGestures,
  computeTicks,
  drawLine,
  drawText,
  GRID_COLOUR,
  MARKER_COLOUR,
  prepareCanvas,
  TEXT_COLOUR,
} from "./plot.js";

const LEFT_PX = 34;
const TOP_PX = 18;
const BOTTOM_PX = 18;
const GAP_PX = 8;
const STEP_DEG = 15;
const toGreyLevel = (amplitude) => 255 - 255 * (amplitude / 255) ** 0.7;

function decodeSector(sector) {
  const amplitudes = Uint8Array.from(atob(sector.heights), (character) => character.charCodeAt(0));
  const [channelCount, columns, rows] = sector.shape;
  const getAScan = (channelIndex, column) =>
    amplitudes.subarray((channelIndex * columns + column) * rows).subarray(0, rows);
  const images = Array.from({ length: channelCount }, (_, channelIndex) => {
    const imageData = new ImageData(columns, rows);
    const canvas = new OffscreenCanvas(columns, rows);
    for (let column = 0; column < columns; column++) {
      getAScan(channelIndex, column).forEach((amplitude, row) =>
        imageData.data.set(
          [toGreyLevel(amplitude), toGreyLevel(amplitude), toGreyLevel(amplitude), 255],
          4 * (row * columns + column),
        ),
      );
    }
    canvas.getContext("2d").putImageData(imageData, 0, 0);
    return canvas;
  });
  return { ...sector, columns, rows, getAScan, images };
}

// The selected channel gets a wider panel than its neighbours.
function computePanels(canvas, sector, channel) {
  const visibleIndices = sector.images
    .map((_, channelIndex) => channelIndex)
    .filter(
      (channelIndex) =>
        canvas.clientWidth > 520 || Math.abs(sector.first_channel + channelIndex - channel) <= 1,
    );
  const getWidthWeight = (channelIndex) =>
    sector.first_channel + channelIndex === channel ? 2.5 : 1;
  const unitWidthPx =
    (canvas.clientWidth - LEFT_PX - GAP_PX * visibleIndices.length) /
    visibleIndices.reduce((sum, channelIndex) => sum + getWidthWeight(channelIndex), 0);
  let left = LEFT_PX;
  return visibleIndices.map((channelIndex) => {
    const panel = {
      channelIndex,
      channel: sector.first_channel + channelIndex,
      left,
      width: unitWidthPx * getWidthWeight(channelIndex),
    };
    left += panel.width + GAP_PX;
    return panel;
  });
}

function drawAScan(canvas, sector, cursor) {
  const { context, width, height } = prepareCanvas(canvas);
  const amplitudes = sector.getAScan(cursor.channelIndex, cursor.column);
  const x = (mm) => LEFT_PX + (mm / sector.depth_mm) * (width - LEFT_PX - GAP_PX);
  const y = (percent) => height - BOTTOM_PX - (percent / 100) * (height - TOP_PX - BOTTOM_PX);
  for (const percent of [0, 50, 100]) {
    drawLine(context, GRID_COLOUR, [LEFT_PX, y(percent)], [width - GAP_PX, y(percent)]);
    drawText(context, `${percent}%`, LEFT_PX - 2, y(percent), "right");
  }
  for (const mm of computeTicks(0, sector.depth_mm - 6, width / 70)) {
    drawText(context, `${mm} mm`, x(mm), height - 8, mm ? "center" : "left");
  }
  drawLine(context, MARKER_COLOUR, [x(cursor.depth_mm), y(0)], [x(cursor.depth_mm), y(100)]);
  drawLine(
    context,
    TEXT_COLOUR,
    ...[...amplitudes].map((amplitude, row) => [
      x(((row + 0.5) / sector.rows) * sector.depth_mm),
      y(amplitude / 2.55),
    ]),
  );
  const row = Math.min(
    Math.floor((cursor.depth_mm / sector.depth_mm) * sector.rows),
    sector.rows - 1,
  );
  canvas.ariaLabel = `A-scan of channel ${sector.first_channel + cursor.channelIndex} at ${((cursor.angle_deg + 720) % 360).toFixed(1)}°: ${(amplitudes[row] / 2.55).toFixed(0)}% at ${cursor.depth_mm.toFixed(0)} mm`;
  drawText(context, canvas.ariaLabel, LEFT_PX, 8, "left");
}

// Return null if the wheel's recording is unavailable.
export async function createWheelViewer(run, finding) {
  const revolution = await fetchJson(`runs/${run}/turn`);
  if (!revolution.recorded) return null;
  const canvas = h("canvas.sector");
  const aScanCanvas = h("canvas.a-scan", { role: "img" });
  let angleDeg = finding?.angle_deg ?? 0;
  let channel = finding ? finding.channels[finding.channels.length >> 1] : revolution.channels >> 1;
  let sector = null;
  let cursor = null;
  const getPlotHeight = () => canvas.clientHeight - TOP_PX - BOTTOM_PX;

  function locatePoint(
    { x, y },
    panel = computePanels(canvas, sector, channel).findLast(
      (candidate) => candidate.left <= Math.max(x, LEFT_PX),
    ),
  ) {
    const fraction = Math.min(Math.max((x - panel.left) / panel.width, 0), 0.999);
    const depth_mm = Math.min(Math.max((y - TOP_PX) / getPlotHeight(), 0), 1) * sector.depth_mm;
    return {
      panel,
      channelIndex: panel.channelIndex,
      column: Math.floor(fraction * sector.columns),
      angle_deg: sector.from_deg + fraction * (sector.to_deg - sector.from_deg),
      depth_mm,
    };
  }

  function drawSector() {
    if (!sector) return;
    const { context } = prepareCanvas(canvas);
    const y = (mm) => TOP_PX + (mm / sector.depth_mm) * getPlotHeight();
    for (const mm of computeTicks(0, sector.depth_mm, getPlotHeight() / 36)) {
      drawText(context, mm, LEFT_PX - 4, y(mm), "right");
    }
    drawText(context, "mm", LEFT_PX - 4, 6, "right");
    for (const { channelIndex, left, width, channel: panelChannel } of computePanels(
      canvas,
      sector,
      channel,
    )) {
      const x = (degrees) =>
        left +
        (((((degrees - sector.from_deg) % 360) + 360) % 360) / (sector.to_deg - sector.from_deg)) *
          width;
      context.drawImage(sector.images[channelIndex], left, TOP_PX, width, getPlotHeight());
      context.strokeStyle = panelChannel === channel ? TEXT_COLOUR : GRID_COLOUR;
      context.strokeRect(left, TOP_PX, width, getPlotHeight());
      drawText(context, width > 80 ? `Channel ${panelChannel}` : panelChannel, left + width / 2, 8);
      for (const degrees of computeTicks(sector.from_deg + 3, sector.to_deg - 3, width / 45)) {
        drawText(context, `${(degrees + 720) % 360}°`, x(degrees), y(sector.depth_mm) + 10);
      }
      if (finding?.channels.includes(panelChannel) && x(finding.angle_deg) < left + width) {
        context.strokeStyle = MARKER_COLOUR;
        context.strokeRect(
          x(finding.angle_deg) - width / 8,
          y(finding.depth_mm) - 14,
          width / 4,
          28,
        );
      }
      const cursorX = left + ((cursor.column + 0.5) / sector.columns) * width;
      if (cursor.channelIndex === channelIndex) {
        for (const end of [0, getPlotHeight() - 8]) {
          drawLine(context, MARKER_COLOUR, [cursorX, TOP_PX + end], [cursorX, TOP_PX + end + 8]);
        }
      }
    }
    drawAScan(aScanCanvas, sector, cursor);
  }

  const loadSector = coalesceCalls(async () => {
    sector = decodeSector(await fetchJson(`runs/${run}/sector`, { angle_deg: angleDeg, channel }));
    cursor = {
      channelIndex: channel - sector.first_channel,
      column: sector.columns >> 1,
      angle_deg: angleDeg,
      depth_mm: cursor?.depth_mm ?? finding?.depth_mm ?? 30,
    };
    drawSector();
  });

  function goTo(degrees, targetChannel) {
    [angleDeg, channel] = [
      (degrees + 360) % 360,
      Math.min(Math.max(targetChannel, 0), revolution.channels - 1),
    ];
    loadSector();
  }

  const boxTool = createBoxTool({
    run,
    classes: () => revolution.classes,
    measureBox(start, end) {
      const first = locatePoint(start);
      const last = locatePoint(end, first.panel);
      return {
        channel: first.panel.channel,
        along: [first.angle_deg, last.angle_deg],
        depth_mm: [first.depth_mm, last.depth_mm],
      };
    },
    onSaved: drawSector,
  });
  bindGestures(canvas, {
    onHover(point) {
      if (sector) cursor = locatePoint(point);
      drawSector();
    },
    onDrag: (_, point, start) => boxTool.isActive() && boxTool.drawBox(canvas, start, point),
    onRelease: (start, end) => boxTool.isActive() && boxTool.finishBox(start, end),
  });

  const createStepButton = (text, label, degrees, channels) =>
    h(
      "button",
      { ariaLabel: label, onclick: () => goTo(angleDeg + degrees, channel + channels) },
      text,
    );
  const toolbar = h(
    ".tools",
    createStepButton("‹", "Back round the wheel", -STEP_DEG, 0),
    createStepButton("›", "On round the wheel", STEP_DEG, 0),
    createStepButton("Ch −", "The channel before", 0, -1),
    createStepButton("Ch +", "The next channel", 0, 1),
    boxTool.button,
  );
  new ResizeObserver(drawSector).observe(canvas);
  await loadSector();
  return { element: h(".viewer", toolbar, h(".plot", canvas), aScanCanvas), goTo };
}
