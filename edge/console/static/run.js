// The view of one run or wheel job: result, downloads, signature and full scan.

import { fetchJson } from "./api.js";
import { h, setChildren } from "./dom.js";
import { createAnnotationRow } from "./finding.js";
import { createLoader } from "./lists.js";
import { formatCut } from "./live-cell.js";
import { createFindingRow } from "./live-rail.js";
import { createRailViewer } from "./rail-viewer.js";
import { createDownloadLinks, createRunChips } from "./records.js";
import { buildLink } from "./router.js";
import { openSignDialog } from "./run-dialogs.js";
import { createWheelMaps } from "./wheel-maps.js";
import { createWheelViewer } from "./wheel-viewer.js";
import {
  describeOutcome,
  formatInterval,
  formatRailName,
  formatReason,
  formatTime,
} from "./format.js";

const MAX_UNTESTED_ROWS = 200;

async function showScan(run, findings, evidence) {
  const onSelect = ({ id }) =>
    (location.hash = buildLink("review", { id, run: run.run, state: "all" }));
  const viewer = await (
    run.task === "rail"
      ? createRailViewer(run.run, null, onSelect)
      : createWheelViewer(run.run, findings[0])
  ).catch((error) => ({ error }));
  if (!viewer?.element) {
    return setChildren(
      evidence,
      h("p.empty", viewer?.error.message ?? "No recording of it is here."),
    );
  }
  if (run.task === "rail") return setChildren(evidence, viewer.element);
  const maps = createWheelMaps(onSelect, viewer.goTo);
  maps.show(run, findings);
  setChildren(evidence, maps.element, viewer.element);
}

function renderSidebar(run, findingsPage, outline) {
  const untested = (outline?.coverage ?? []).filter((interval) => interval.reason);
  const { wheel, wheelset } = run.about;
  const renderSection = (title, rows) => rows.length > 0 && [h("h3", title), h("ul", rows)];
  return h(
    ".aside",
    h(
      "",
      h("p", h("b", formatCut(run))),
      h("p", describeOutcome(run).detail),
      h(
        "p.tools",
        [wheel, wheelset].map(
          (name) =>
            name &&
            h("a.button", { href: buildLink("records/wheel", { name }) }, `History of ${name}`),
        ),
      ),
      renderSection("Signed", [
        ...run.reviews.map((annotation) => createAnnotationRow(annotation)),
        ...run.amendments.map((annotation) => createAnnotationRow(annotation, true)),
      ]),
      renderSection(`Findings: ${findingsPage.total}`, findingsPage.findings.map(createFindingRow)),
      renderSection(
        "Not tested",
        untested
          .slice(0, MAX_UNTESTED_ROWS)
          .map((interval) =>
            h(
              "li.row",
              h(
                "span",
                h("b", formatInterval(interval)),
                h("small", `${formatRailName(interval)}: ${formatReason(interval.reason)}`),
              ),
            ),
          ),
      ),
    ),
  );
}

async function fetchRun(id) {
  const run = await fetchJson(`runs/${id}`);
  const findingsPage = fetchJson("findings", { run: run.reanalyses ?? run.run, state: "all" });
  return Promise.all([
    run,
    findingsPage,
    run.task === "rail" ? fetchJson(`runs/${run.run}/outline`) : null,
  ]);
}

export function createRunView() {
  const element = h("article.card.finding.record");
  const load = createLoader(element);
  let id;
  let evidence;

  // The viewer element is reused, so that it keeps its position when the record is re-rendered.
  function reloadRun() {
    load(
      () => fetchRun(id),
      ([run, findingsPage, outline]) => {
        if (!evidence) showScan(run, findingsPage.findings, (evidence = h(".evidence")));
        return [
          h(
            "header",
            h("a.button", { href: buildLink("records"), ariaLabel: "To all records" }, "‹"),
            h("h2", run.name, h("small", formatTime(run.time))),
            h("span.chips", createRunChips(run)),
          ),
          h(".body", evidence, renderSidebar(run, findingsPage, outline)),
          h(
            "p.buttons",
            findingsPage.total > 0 &&
              h(
                "a.button",
                { href: buildLink("review", { run: run.reanalyses ?? run.run }) },
                "Review",
              ),
            createDownloadLinks(
              `runs/${run.run}`,
              run.task === "rail" ? ["html", "csv", "geojson"] : ["html", "csv"],
            ),
            h(
              "button.main",
              { disabled: !run.ended, onclick: () => openSignDialog(run, reloadRun) },
              "Sign",
            ),
          ),
        ];
      },
    );
  }

  function show(route) {
    [id, evidence] = [route.parts[1], null];
    reloadRun();
  }

  addEventListener("reviewed", reloadRun);
  return { element, show, close: () => removeEventListener("reviewed", reloadRun) };
}
