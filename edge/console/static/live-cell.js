// The Live view of a wheel cell.

import { renderDeviceStatus } from "./device-status.js";
import { createDefinitionList, h, setChildrenIfChanged } from "./dom.js";
import { createFindingRow } from "./live-rail.js";
import { buildLink } from "./router.js";
import { createWheelMaps } from "./wheel-maps.js";
import { describeOutcome, formatOutcome, formatTime } from "./format.js";

const MAP_REFRESH_INTERVAL_MS = 1000;

export function formatCut(run) {
  const verdict = run.verdicts.at(-1);
  if (verdict?.action === "scrap") return "Scrap this wheel";
  return (
    verdict?.cut_mm && `Cut ${verdict.cut_mm} mm, to a diameter of ${verdict.diameter_after_mm} mm`
  );
}

function renderCurrentWheel({ run }) {
  if (!run) return h(".verdict.plain", h("strong", "No wheel yet"));
  const outcome = describeOutcome(run);
  const { wheelset, side, job, recipe } = run.about;
  const details = [
    wheelset && `wheelset ${wheelset}`,
    side,
    `job ${job}`,
    recipe && `recipe ${recipe}`,
    formatTime(run.time),
  ];
  return h(
    `.verdict.${outcome.tone}`,
    h("a.wheel", { href: buildLink(`records/run/${run.run}`) }, run.name),
    h("strong", formatOutcome(outcome)),
    h("b.cut", formatCut(run)),
    h("p.why", outcome.detail),
    h("small", details.filter(Boolean).join(" · ")),
  );
}

function describeReferenceChecks({ status, checks = [] }) {
  const recipes = [...new Set([...status.needs_reference, ...checks.map((check) => check.recipe)])];
  return recipes.map((recipe) => {
    const check = checks.find((candidate) => candidate.recipe === recipe);
    const lastResult = check
      ? `${check.passed ? "passed" : "failed"} ${formatTime(check.time)}`
      : "never run";
    return [
      `Reference, ${recipe}`,
      status.needs_reference.includes(recipe) ? `✕ due; ${lastResult}` : `✓ ${lastResult}`,
    ];
  });
}

export function createLiveCellView() {
  const [wheelPanel, statePanel, findingsPanel, footer] = [
    h("section", { id: "wheel" }),
    h("section.card", { id: "cell" }),
    h("section.card", { id: "latest" }),
    h("footer.box"),
  ];
  const maps = createWheelMaps(
    (finding) =>
      (location.hash = buildLink("review", { id: finding.id, run: finding.run, state: "all" })),
  );
  let renderedKey = null;

  function update(live) {
    const { run, plc, findings = [] } = live;
    setChildrenIfChanged(wheelPanel, renderCurrentWheel(live));
    setChildrenIfChanged(
      statePanel,
      createDefinitionList([
        ["PLC", `${plc === "silent" ? "✕" : "✓"} ${plc}`],
        ...describeReferenceChecks(live),
      ]),
    );
    setChildrenIfChanged(
      findingsPanel,
      h("h2", "Findings"),
      h("ul", findings.map(createFindingRow)),
      !findings.length && h("p.none", "None."),
    );
    setChildrenIfChanged(footer, renderDeviceStatus(live.status));
    const renderKey = JSON.stringify([
      run?.run,
      run?.ended ?? Math.floor(performance.now() / MAP_REFRESH_INTERVAL_MS),
      findings.length,
    ]);
    if (renderKey !== renderedKey) maps.show(run, findings);
    renderedKey = renderKey;
  }
  return {
    element: h(
      ".live.in-cell",
      h(".side", wheelPanel, statePanel, findingsPanel),
      maps.element,
      footer,
    ),
    update,
  };
}
