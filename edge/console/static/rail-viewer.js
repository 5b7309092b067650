// The rail viewer: a run's B-scan with pan and zoom, and the previous run below it.

import { coalesceCalls, fetchJson } from "./api.js";
import {
  computeChainage,
  createTransform,
  drawScan,
  getFindingBox,
  getProbeColours,
} from "./bscan.js";
import { createSelect, h, setChildren } from "./dom.js";
import { createBoxTool } from "./missed-flaw.js";
import { bindGestures, MARKER_COLOUR, prepareCanvas, TEXT_COLOUR } from "./plot.js";
import { capitalise, formatRailName, formatTime } from "./format.js";

const MIN_WIDTH_MM = 200;
const MAX_WIDTH_MM = 30_000;
const DEFAULT_WIDTH_MM = 1600;
const PHONE_WIDTH_MM = 900;
const PREFETCH_FACTOR = 1.5;
const TAP_TOLERANCE_PX = 6;
const OUTLINE_TTL_MS = 10_000;
let cachedOutline = null;

// The outline is cached, because consecutive findings are usually in the same run.
function fetchOutline(run, forceReload) {
  if (
    forceReload ||
    cachedOutline?.run !== run ||
    performance.now() - cachedOutline.fetchedAtMs > OUTLINE_TTL_MS
  ) {
    const promise = fetchJson(`runs/${run}/outline`);
    cachedOutline = { run, promise, fetchedAtMs: performance.now() };
    promise.catch(() => (cachedOutline = null));
  }
  return cachedOutline.promise;
}

function createScene(outline, { stretch, rail }) {
  const isOnRail = (item) => (item.stretch ?? 1) === stretch && (item.rail ?? rail) === rail;
  return {
    probes: outline.probes,
    isDescending: outline.about.direction === "down",
    anchors: outline.anchors.filter(isOnRail),
    features: outline.things.filter(isOnRail),
    untested: outline.coverage.filter((item) => isOnRail(item) && item.reason),
  };
}

function getExtentMm(outline, stretch) {
  const intervals = outline.coverage.filter((interval) => interval.stretch === stretch);
  return intervals.length
    ? [
        intervals[0].from_mm,
        intervals.reduce((max, interval) => Math.max(max, interval.to_mm), -Infinity),
      ]
    : [0, 0];
}

const createInterval = (centreMm, width) => ({
  from_mm: centreMm - width / 2,
  to_mm: centreMm + width / 2,
});
const fetchEchoes = (run, { stretch, rail }, centreMm, width) =>
  fetchJson(`runs/${run}/echoes`, {
    stretch,
    rail,
    ...createInterval(centreMm, PREFETCH_FACTOR * width),
  });

function drawOverview(canvas, scene, [minMm, maxMm]) {
  const { context, width, height } = prepareCanvas(canvas);
  const x = (mm) => ((mm - minMm) / (maxMm - minMm || 1)) * width;
  const drawBar = (colour, from, to, paddingPx, top = 0) => {
    context.fillStyle = colour;
    context.fillRect(x(from) - paddingPx / 2, top, x(to) - x(from) + paddingPx, height - 2 * top);
  };
  drawBar("#c9d6e4", minMm, maxMm, 0, 6);
  for (const interval of scene.untested) drawBar("#e0b000", interval.from_mm, interval.to_mm, 3, 6);
  for (const feature of scene.features) {
    if (feature.event === "alarm") {
      drawBar(MARKER_COLOUR, feature.position_mm, feature.position_mm, 2, 6);
    }
  }
  Object.assign(context, { strokeStyle: TEXT_COLOUR, lineWidth: 2 });
  context.strokeRect(x(scene.from_mm) - 3, 1, x(scene.to_mm) - x(scene.from_mm) + 6, height - 2);
}

function createPreviousRunPanel(run) {
  const canvas = h("canvas.bscan");
  const title = h("p.caption");
  const element = h(".previous", { hidden: true }, title, h(".plot", canvas));
  const outlines = new Map();
  let loaded = null;

  function drawView({ centreMm, width, hiddenProbes }) {
    if (element.hidden || !loaded) return;
    const previousCentreMm =
      loaded.match.position_mm + loaded.match.way * (centreMm - loaded.centreMm);
    drawScan(canvas, {
      ...loaded.scene,
      ...createInterval(previousCentreMm, width),
      hiddenProbes,
      isMirrored: loaded.match.way < 0,
    });
  }

  const loadView = coalesceCalls(async (view) => {
    if (element.hidden) return;
    const { centreMm, width, stretch, rail } = view;
    const match = await fetchJson(`runs/${run}/previous`, { stretch, rail, position_mm: centreMm });
    canvas.hidden = !match;
    if (!match) return setChildren(title, "No earlier run is known here.");
    if (!outlines.has(match.run)) {
      outlines.set(match.run, await fetchJson(`runs/${match.run}/outline`));
    }
    const outline = outlines.get(match.run);
    const echoes = await fetchEchoes(match.run, match, match.position_mm, width);
    loaded = { match, centreMm, scene: { ...createScene(outline, match), echoes } };
    setChildren(
      title,
      `The run of ${formatTime(outline.time)}`,
      match.way < 0 && ", which went the other way",
      !match.sure && h("b", ". By its km alone: it may be tens of metres out"),
      !echoes.recorded && h("b", ". Its recording is not here"),
      ".",
    );
    drawView(view);
  });
  return { element, drawView, loadView };
}

// Return the viewer centred on `finding`, or on the run's start without one. Return null if the
// run's recording is unavailable.
export async function createRailViewer(run, finding, onSelect) {
  let outline = await fetchOutline(run);
  if (finding && !outline.things.some((feature) => feature.id === finding.id)) {
    outline = await fetchOutline(run, true);
  }
  if (!outline.recorded) return null;
  const start = finding ?? outline.coverage[0] ?? {};
  const defaultWidthMm = innerWidth < 600 ? PHONE_WIDTH_MM : DEFAULT_WIDTH_MM;
  const view = {
    stretch: start.stretch ?? 1,
    rail: start.rail ?? 0,
    centreMm: finding?.position_mm ?? (start.from_mm ?? 0) + defaultWidthMm / 2,
    width: defaultWidthMm,
    hiddenProbes: new Set(),
  };
  const canvas = h("canvas.bscan", {
    tabIndex: 0,
    ariaLabel: "B-scan: drag to pan, pinch or scroll to zoom",
  });
  const overview = h("canvas.overview");
  const previousPanel = createPreviousRunPanel(run);
  const errorMessage = h("p.silent", { hidden: true });
  let baseScene = createScene(outline, view);
  let echoes = {};
  const getScene = () => ({
    ...baseScene,
    ...createInterval(view.centreMm, view.width),
    echoes,
    hiddenProbes: view.hiddenProbes,
    selectedId: finding?.id,
  });

  function drawView() {
    drawScan(canvas, getScene());
    drawOverview(overview, getScene(), getExtentMm(outline, view.stretch));
    previousPanel.drawView(view);
  }

  const loadEchoes = coalesceCalls(async () => {
    echoes = await fetchEchoes(run, view, view.centreMm, view.width).catch((error) => {
      errorMessage.textContent = error.message;
      return {};
    });
    errorMessage.hidden = "recorded" in echoes;
    drawView();
    previousPanel.loadView({ ...view });
  });

  function moveView(centreMm, width = view.width) {
    const [minMm, maxMm] = getExtentMm(outline, view.stretch);
    view.width = Math.min(Math.max(width, MIN_WIDTH_MM), MAX_WIDTH_MM);
    view.centreMm = Math.min(
      Math.max(centreMm, minMm - 1000),
      Math.max(maxMm, finding?.position_mm ?? maxMm) + 1000,
    );
    drawView();
    loadEchoes();
  }

  function zoomView(factor, x) {
    const pivotMm = x == null ? view.centreMm : createTransform(canvas, getScene()).toPositionMm(x);
    const width = Math.min(Math.max(view.width * factor, MIN_WIDTH_MM), MAX_WIDTH_MM);
    moveView(pivotMm + ((view.centreMm - pivotMm) * width) / view.width, width);
  }

  const boxTool = createBoxTool({
    run,
    classes: () => outline.classes,
    measureBox(start, end) {
      const { toPositionMm, toDepthMm } = createTransform(canvas, getScene());
      return {
        stretch: view.stretch,
        rail: view.rail,
        along: [toPositionMm(start.x), toPositionMm(end.x)],
        depth_mm: [toDepthMm(start.y), toDepthMm(end.y)],
      };
    },
    async onSaved() {
      baseScene = createScene((outline = await fetchOutline(run, true)), view);
      drawView();
    },
  });

  function handleTap({ x, y }) {
    const containsPoint = ([left, top, width, height]) =>
      x >= left && x <= left + width && y >= top && y <= top + height;
    const tappedFinding = baseScene.features.find(
      (feature) =>
        feature.event !== "landmark" &&
        containsPoint(getFindingBox(createTransform(canvas, getScene()), feature)),
    );
    if (tappedFinding) onSelect(tappedFinding);
  }

  bindGestures(canvas, {
    onZoom: zoomView,
    onDrag(previousPoint, point, start) {
      if (!boxTool.isActive()) {
        return moveView(
          view.centreMm -
            ((point.x - previousPoint.x) * view.width) / createTransform(canvas, getScene()).width,
        );
      }
      drawView();
      boxTool.drawBox(canvas, start, point);
    },
    onRelease: (start, end) =>
      boxTool.isActive()
        ? boxTool.finishBox(start, end)
        : Math.abs(start.x - end.x) < TAP_TOLERANCE_PX && handleTap(end),
  });
  const jumpToPoint = ({ x }) => {
    const [minMm, maxMm] = getExtentMm(outline, view.stretch);
    moveView(minMm + (x / overview.clientWidth) * (maxMm - minMm));
  };
  bindGestures(overview, {
    onDrag: (_, point) => jumpToPoint(point),
    onRelease: (_, end) => jumpToPoint(end),
  });
  canvas.onkeydown = ({ key }) => {
    const directionSign = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (directionSign) moveView(view.centreMm + (directionSign * view.width) / 2);
  };

  const railKeys = [...new Set(outline.coverage.map(({ stretch, rail }) => `${stretch} ${rail}`))];
  const hasSeveralStretches =
    new Set(outline.coverage.map((interval) => interval.stretch)).size > 1;
  const getRailSide = (rail) =>
    outline.about.side &&
    (rail ? { left: "right", right: "left" }[outline.about.side] : outline.about.side);
  const formatRailOption = ([stretch, rail]) =>
    `${capitalise(formatRailName({ rail, side: getRailSide(rail) }))}${hasSeveralStretches ? `, stretch ${stretch}` : ""}`;
  const railSelect = createSelect(
    "part",
    railKeys.map((railKey) => [railKey, formatRailOption(railKey.split(" ").map(Number))]),
    `${view.stretch} ${view.rail}`,
  );
  Object.assign(railSelect, { hidden: railKeys.length < 2, ariaLabel: "Rail" }).onchange = () => {
    [view.stretch, view.rail] = railSelect.value.split(" ").map(Number);
    [baseScene, echoes] = [createScene(outline, view), {}];
    moveView(view.centreMm);
  };

  const kmInput = h("input.go", {
    type: "number",
    step: "any",
    placeholder: "Go to km",
    ariaLabel: "Go to km",
    hidden: computeChainage(baseScene, view.centreMm) == null,
  });
  kmInput.onchange = () => {
    let mm = view.centreMm;
    for (let iteration = 0; iteration < 3 && kmInput.value; iteration++) {
      mm +=
        (baseScene.isDescending ? -1000 : 1000) *
        (1000 * kmInput.valueAsNumber - computeChainage(baseScene, mm));
    }
    moveView(mm);
  };

  const previousButton = h(
    "button",
    { ariaPressed: false },
    h("span", "Previous", h("span.long", " run")),
  );
  previousButton.onclick = () => {
    previousButton.ariaPressed = previousPanel.element.hidden;
    previousPanel.element.hidden = !previousPanel.element.hidden;
    previousPanel.loadView({ ...view });
  };

  const colours = getProbeColours(outline.probes);
  const legend = outline.probes.map(({ name, angle_deg, direction }, index) => {
    const swatch = h("i");
    const toggle = h(
      "button.probe",
      {
        ariaPressed: true,
        title: `${angle_deg}°, looking ${["backward", "down", "forward"][direction + 1]}`,
      },
      swatch,
      name,
    );
    swatch.style.background = colours[index];
    toggle.onclick = () => {
      toggle.ariaPressed = view.hiddenProbes.delete(index) || !view.hiddenProbes.add(index);
      drawView();
    };
    return toggle;
  });

  const createToolButton = (text, label, action) =>
    h("‹›".includes(text) ? "button.pan" : "button", { ariaLabel: label, onclick: action }, text);
  const toolbar = h(
    ".tools",
    createToolButton("‹", "Back along the run", () => moveView(view.centreMm - view.width / 2)),
    createToolButton("›", "On along the run", () => moveView(view.centreMm + view.width / 2)),
    createToolButton("−", "Zoom out", () => zoomView(2)),
    createToolButton("+", "Zoom in", () => zoomView(0.5)),
    railSelect,
    previousButton,
    boxTool.button,
    kmInput,
  );
  new ResizeObserver(drawView).observe(canvas);
  await loadEchoes();
  return {
    element: h(
      ".viewer",
      toolbar,
      h(".plot", canvas, errorMessage),
      previousPanel.element,
      overview,
      h(".key", legend),
    ),
    probes: outline.probes,
  };
}
