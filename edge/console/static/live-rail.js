// The Live view of a rail trolley.

import { coalesceCalls, fetchJson } from "./api.js";
import { renderDeviceStatus } from "./device-status.js";
import { drawScan, getProbeColours } from "./bscan.js";
import { h, setChildren, setChildrenIfChanged } from "./dom.js";
import { buildLink } from "./router.js";
import { openEndRunDialog, openMarkDialog, openStartRunDialog } from "./run-dialogs.js";
import {
  capitalise,
  createChip,
  createSeverityChip,
  createTrendChip,
  describeOutcome,
  formatDistance,
  formatInterval,
  formatKm,
  formatLocation,
  formatName,
  formatRailName,
  formatReason,
} from "./format.js";

const LOOKAHEAD_MM = 300;
const SCROLL_STEP_MM = 100;

function renderPosition({ status, run, inspected_mm }) {
  const about = run?.about ?? {};
  const isRunOpen = Boolean(status.run);
  const line = run?.is_reference
    ? "Reference rail"
    : [about.line ?? "No line", about.track && `track ${about.track}`].filter(Boolean).join(", ");
  let positionText = "No run is open";
  if (isRunOpen && status.chainage_m != null) positionText = `km ${formatKm(status.chainage_m)}`;
  else if (isRunOpen) {
    positionText = status.stretch ? `${(status.position_mm / 1000).toFixed(1)} m` : "Not yet moved";
  }
  const directionText =
    "start_km" in about &&
    (about.direction === "down" ? "▼ towards lower km" : "▲ towards higher km");
  return [
    h(
      ".now",
      h("strong", positionText),
      status.unsure && createChip("✕ Place unsure: mark the next post", "doubt"),
    ),
    h(
      "p",
      isRunOpen
        ? h("b", line)
        : run && h("b", `Last: ${run.name}, ${describeOutcome(run).text.toLowerCase()}`),
      isRunOpen && [
        directionText && h("span", directionText),
        h("span", `${status.speed_kmh} km/h`),
      ],
      run && h("span", `${formatDistance((inspected_mm ?? 0) / 1000)} inspected`),
    ),
  ];
}

function createProbeChips({ status, probes }, rail) {
  const colours = getProbeColours(probes);
  const hasData = status.rails.includes(rail);
  return probes.map(({ name }, index) => {
    const fault = status.probe_faults[rail]?.[name];
    const checkDistanceM = status.proofs_m[rail]?.[name];
    const description =
      fault ??
      (checkDistanceM == null
        ? "not yet proved in this run"
        : `proved ${formatDistance(checkDistanceM)} back`);
    const symbol = fault ? `✕ ${fault}` : hasData && checkDistanceM != null ? "✓" : "?";
    const swatch = h("i");
    swatch.style.background = colours[index];
    return h(
      `span.probe.${fault ? "failed" : ""}`,
      { title: `${name}: ${description}` },
      swatch,
      `${name} ${symbol}`,
    );
  });
}

function createRailPanel(rail) {
  const canvas = h("canvas.bscan");
  const image = h("img.vendor", { alt: "The latest B-scan", hidden: true });
  const title = h("h2");
  const legend = h(".key");
  const noDataMessage = h("p.silent");
  const element = h(
    "section.card.rail",
    h("header", title, legend),
    h(".plot", canvas, image, noDataMessage),
  );
  element.dataset.rail = rail;
  let scene = null;
  let renderedKey = null;
  new ResizeObserver(() => scene && drawScan(canvas, scene)).observe(canvas);

  const loadScan = coalesceCalls(
    async ({ status, run, probes, findings, pass_again, pictures: isImageInput }) => {
      const widthMm = canvas.clientWidth < 600 ? 1500 : canvas.clientWidth < 1000 ? 2500 : 4000;
      const to_mm =
        Math.ceil((status.position_mm + LOOKAHEAD_MM) / SCROLL_STEP_MM) * SCROLL_STEP_MM;
      const { stretch } = status;
      const parameters = { stretch, rail, from_mm: to_mm - widthMm, to_mm };
      const echoes = isImageInput
        ? { recorded: false }
        : await fetchJson(`runs/${status.run}/echoes`, parameters);
      [canvas.hidden, image.hidden] = [!echoes.recorded, echoes.recorded];
      if (!echoes.recorded) image.src = `/api/scan.png?rail=${rail}&at=${status.counts.frames}`;
      const isOnThisRail = (item) => item.rail === rail && item.stretch === stretch;
      const anchors = [{ position_mm: status.position_mm, chainage_m: status.chainage_m }];
      scene = {
        ...parameters,
        echoes,
        probes,
        anchors,
        isDescending: run?.about.direction === "down",
        features: findings.filter(isOnThisRail),
        untested: pass_again.filter(isOnThisRail),
      };
      if (echoes.recorded) drawScan(canvas, scene);
    },
  );

  function update(live, railInfo) {
    const { status } = live;
    const hasData = status.run && status.stretch && (status.rails.includes(rail) || live.pictures);
    setChildrenIfChanged(title, capitalise(formatRailName(railInfo)));
    setChildrenIfChanged(legend, !live.pictures && createProbeChips(live, rail));
    noDataMessage.hidden = Boolean(hasData);
    noDataMessage.textContent = !status.run
      ? "No run is open."
      : status.stretch
        ? "This rail has sent nothing in this run."
        : "Nothing has come yet in this run.";
    const renderKey = JSON.stringify([
      status.run,
      status.position_mm,
      status.last_alarm,
      live.findings?.length,
      live.pass_again?.length,
    ]);
    if (hasData && renderKey !== renderedKey) loadScan({ findings: [], pass_again: [], ...live });
    renderedKey = hasData ? renderKey : null;
  }
  return { element, update };
}

function renderRetestIntervals({ pass_again = [], pass_again_count, status }) {
  const renderDistance = ({ back_m }) =>
    back_m != null && h("b.far", `${formatDistance(back_m)} ${back_m < 0 ? "ahead" : "back"}`);
  const mergedIntervals = new Map();
  for (const interval of pass_again) {
    const key = `${interval.stretch} ${formatInterval(interval)} ${interval.reason}`;
    mergedIntervals.set(key, {
      ...interval,
      rails: mergedIntervals.has(key) ? "both rails" : formatRailName(interval),
    });
  }
  const omittedCount = pass_again_count - pass_again.length;
  return [
    h(
      "h2",
      status.run ? "Pass again" : "Not tested",
      mergedIntervals.size > 0 &&
        h("span.count", `${mergedIntervals.size}${omittedCount ? "+" : ""}`),
    ),
    h(
      "ul",
      [...mergedIntervals.values()].map((interval) =>
        h(
          "li.row.doubt",
          h(
            "span",
            h("b", formatInterval(interval)),
            h("small", `${interval.rails}: ${formatReason(interval.reason)}`),
          ),
          renderDistance(interval),
        ),
      ),
    ),
    !pass_again.length && h("p.none", "Nothing."),
  ];
}

function renderDefectsAhead({ ahead: defects, status, run }) {
  // An earlier run's chainage may be offset from this run's, so positions are shown in this run's.
  const directionSign = run?.about.direction === "down" ? -1 : 1;
  const withCurrentChainage = (defect) =>
    status.chainage_m == null
      ? defect
      : { ...defect, chainage_m: status.chainage_m + directionSign * defect.ahead_m };
  const formatDistanceAhead = ({ ahead_m, sure }) =>
    `${sure ? "" : "about "}${formatDistance(Math.max(ahead_m, 0))}`;
  return [
    h("h2", "Known defects ahead"),
    h(
      "ul",
      defects?.map((defect) =>
        h(
          "li",
          h(
            "a.row",
            { href: buildLink("records/defects", { line: defect.line, id: defect.id }) },
            h(
              "span",
              h("b", formatName(defect.class)),
              h("small", `${formatLocation(withCurrentChainage(defect))}; ${defect.state}`),
            ),
            h("b.far", formatDistanceAhead(defect)),
          ),
        ),
      ),
    ),
    !defects?.length && h("p.none", defects ? "None within 1 km." : "Not known."),
  ];
}

export function createFindingRow(finding) {
  return h(
    "li",
    h(
      "a.row",
      { href: buildLink("review", { id: finding.id, run: finding.run, state: "all" }) },
      h("span", h("b", formatName(finding.class)), h("small", formatLocation(finding))),
      h(
        "span.chips",
        finding.defect && createChip("known"),
        createTrendChip(finding.trend),
        createSeverityChip(finding),
      ),
    ),
  );
}

export function createLiveRailView() {
  const sections = {
    position: h("section.card.where"),
    retest: h("section.card", { id: "again" }),
    ahead: h("section.card", { id: "ahead" }),
  };
  const [rails, alarmsPanel, footer] = [
    h(".rails"),
    h("section.card", { id: "latest" }),
    h("footer.box"),
  ];
  const panels = new Map();
  let live;
  const createButton = (name, text, action) => h(name, { onclick: () => action(live) }, text);
  const buttons = [
    createButton("button", "Start run", openStartRunDialog),
    createButton("button.main", "Mark", openMarkDialog),
    createButton("button", "End run", openEndRunDialog),
  ];
  const element = h(
    ".live.on-rail",
    sections.position,
    rails,
    h(".side", sections.retest, sections.ahead, alarmsPanel),
    h("p.buttons", buttons),
    footer,
  );

  function update(latest) {
    live = latest;
    const railInfos = (live.rails ?? [{ rail: 0 }]).toSorted((a, b) =>
      (a.side ?? "").localeCompare(b.side ?? ""),
    );
    for (const { rail } of railInfos) {
      if (!panels.has(rail)) panels.set(rail, createRailPanel(rail));
    }
    const elements = railInfos.map(({ rail }) => panels.get(rail).element);
    if (elements.length !== rails.children.length || elements[0] !== rails.firstChild) {
      setChildren(rails, elements);
    }
    for (const railInfo of railInfos) panels.get(railInfo.rail).update(live, railInfo);
    setChildrenIfChanged(sections.position, renderPosition(live));
    setChildrenIfChanged(sections.retest, renderRetestIntervals(live));
    setChildrenIfChanged(sections.ahead, renderDefectsAhead(live));
    const alarms = (live.findings ?? []).filter((finding) => finding.event === "alarm");
    setChildrenIfChanged(
      alarmsPanel,
      h("h2", "Latest alarms"),
      h("ul", alarms.map(createFindingRow)),
      !alarms.length && h("p.none", "None."),
    );
    setChildrenIfChanged(footer, renderDeviceStatus(live.status));
    buttons[1].disabled = buttons[2].disabled = !live.status.run;
  }
  return { element, update };
}
