// The Records views: all runs and wheels, and one wheel's history.

import { buildUrl, fetchJson } from "./api.js";
import { h } from "./dom.js";
import {
  createDateField,
  createFilterForm,
  createLoader,
  createPager,
  getDateRange,
  setFormValues,
} from "./lists.js";
import { buildLink } from "./router.js";
import {
  createChip,
  createSeverityChip,
  createTrendChip,
  describeOutcome,
  formatCount,
  formatLocation,
  formatName,
  formatOutcome,
  formatTime,
  getTimeZone,
} from "./format.js";

const TABS = [
  ["records", "Runs and wheels"],
  ["records/defects", "Defects"],
  ["records/coverage", "Coverage"],
];
const FORMAT_LABELS = { html: "Report", csv: "CSV", geojson: "GeoJSON" };

export const createTabs = (current) =>
  h(
    "nav.tabs",
    TABS.map(([path, name]) =>
      h("a", { href: buildLink(path), ariaCurrent: path === current ? "page" : null }, name),
    ),
  );

export const createDownloadLinks = (path, formats, query = {}) =>
  formats.map((format) =>
    h(
      "a.button",
      {
        href: buildUrl(`/api/${path}/report.${format}`, { ...query, zone: getTimeZone() }),
        target: "_blank",
      },
      FORMAT_LABELS[format],
    ),
  );

export function createRunChips(run) {
  const outcome = describeOutcome(run);
  return [
    createChip(formatOutcome(outcome), outcome.tone),
    run.reanalyses && createChip("re-analysis"),
    run.unreviewed.alarms > 0 && createChip(`${run.unreviewed.alarms} unreviewed`, "doubt"),
    run.reviews.length > 0 &&
      createChip(run.amendments.length ? "signed, then amended" : "signed", "good"),
  ];
}

function createRunRow(run) {
  const cutMm = run.verdicts.at(-1)?.cut_mm;
  const details = [
    formatTime(run.time),
    run.about.wheelset,
    run.about.operator,
    run.box,
    !run.is_reference && formatCount(run.findings, "finding"),
    cutMm && `cut ${cutMm} mm`,
  ];
  return h(
    "li",
    h(
      "a.row",
      { href: buildLink(`records/run/${run.run}`) },
      h("span", h("b", run.name), h("small", details.filter(Boolean).join(" · "))),
      h("span.chips", createRunChips(run)),
    ),
  );
}

export function createDefectRow(defect, href) {
  const details = [
    defect.track && `track ${defect.track}`,
    formatLocation(defect),
    formatCount(defect.runs.length, defect.wheel ? "visit" : "run"),
  ];
  const element = h(
    "a.row",
    { href },
    h("span", h("b", formatName(defect.class)), h("small", details.filter(Boolean).join(", "))),
    h(
      "span.chips",
      createSeverityChip(defect),
      createTrendChip(defect.trend),
      defect.unsure && createChip("unsure", "doubt"),
      createChip(defect.state),
    ),
  );
  element.dataset.id = defect.id;
  return h("li", element);
}

export function createRunListView() {
  const search = h("input", {
    type: "search",
    name: "q",
    placeholder: "Line, wheel, operator or id",
  });
  const form = createFilterForm(
    h("label.wide", "Search", search),
    createDateField("From", "since"),
    createDateField("To", "until"),
  );
  const list = h(".list");
  const load = createLoader(list);
  let query = {};
  let lastUpdateKey = null;
  const loadRuns = () =>
    load(
      () => fetchJson("records", { q: query.q, page: query.page, ...getDateRange(query) }),
      ({ runs, total }) => [
        h("ul", runs.map(createRunRow), !runs.length && h("li.empty", "Nothing fits.")),
        createPager(query, total, "record"),
      ],
    );
  return {
    element: h(".records", createTabs("records"), h("section.card.index", form, list)),
    show(route) {
      setFormValues(form, (query = route.query));
      loadRuns();
    },
    update({ status }) {
      const updateKey = `${status?.run} ${status?.counts.ended}`;
      if (lastUpdateKey !== null && updateKey !== lastUpdateKey) loadRuns();
      lastUpdateKey = updateKey;
    },
  };
}

export function createWheelHistoryView() {
  const card = h("section.card.index");
  const load = createLoader(card);
  const show = ({ query: { name } }) =>
    load(
      () => fetchJson("wheel", { name }),
      ({ runs, defects }) => [
        h(
          "header",
          h("h2", `History of ${name}`),
          h("span.tools", createDownloadLinks("wheel", ["html", "csv"], { name })),
        ),
        h(
          ".list",
          h(
            "ul",
            h("li", h("h3", "Visits")),
            runs.map(createRunRow),
            defects.length > 0 && h("li", h("h3", "Defects")),
            defects.map((defect) =>
              createDefectRow(defect, buildLink("records/defects", { id: defect.id })),
            ),
          ),
        ),
      ],
    );
  return { element: h(".records", createTabs("records"), card), show };
}
