// The coverage view: the tested and untested segments of a line.

import { fetchJson } from "./api.js";
import { createField, createSelect, h } from "./dom.js";
import {
  createDateField,
  createFilterForm,
  createLoader,
  createPager,
  getDateRange,
  PAGE_SIZE,
  setFormValues,
} from "./lists.js";
import { computeTicks, drawLine, drawText, prepareCanvas } from "./plot.js";
import { createDownloadLinks, createTabs } from "./records.js";
import { populateLineSelect } from "./register.js";
import { buildLink } from "./router.js";
import {
  capitalise,
  formatDistance,
  formatInterval,
  formatRailName,
  formatReason,
  formatTime,
} from "./format.js";

const BAR_HEIGHT_PX = 22;
const MARGIN_PX = 14;
const getLengthM = (segment) => segment.to_chainage_m - segment.from_chainage_m;
const sumLengthsM = (segments) => segments.reduce((sum, segment) => sum + getLengthM(segment), 0);
const formatTrackAndRail = (segment) =>
  capitalise(
    [segment.track && `track ${segment.track}`, formatRailName(segment)].filter(Boolean).join(", "),
  );

function createCoverageBar(segments, minM, maxM) {
  const canvas = h("canvas.strip", { role: "img", ariaLabel: "Tested and untested kilometres" });
  new ResizeObserver(() => {
    const { context, width } = prepareCanvas(canvas);
    const x = (metres) => MARGIN_PX + ((metres - minM) / (maxM - minM)) * (width - 2 * MARGIN_PX);
    for (const segment of segments.toSorted((a, b) => b.tested - a.tested)) {
      const [left, widthPx] = [
        x(segment.from_chainage_m),
        Math.max(x(segment.to_chainage_m) - x(segment.from_chainage_m), segment.tested ? 1 : 3),
      ];
      context.fillStyle = segment.tested ? "#0b4f9e" : "#ffd400";
      context.fillRect(
        left,
        segment.tested ? 4 : 0,
        widthPx,
        segment.tested ? BAR_HEIGHT_PX - 8 : BAR_HEIGHT_PX,
      );
      context.strokeStyle = "#11181f";
      if (!segment.tested) context.strokeRect(left, 0.5, widthPx, BAR_HEIGHT_PX);
    }
    for (const metres of computeTicks(minM, maxM, width / 90)) {
      drawLine(context, "#11181f", [x(metres), BAR_HEIGHT_PX], [x(metres), BAR_HEIGHT_PX + 4]);
      drawText(context, Number((metres / 1000).toFixed(4)), x(metres), BAR_HEIGHT_PX + 12);
    }
  }).observe(canvas);
  return canvas;
}

function renderSummary(segments) {
  const minM = segments.reduce((min, segment) => Math.min(min, segment.from_chainage_m), Infinity);
  const maxM = segments.reduce((max, segment) => Math.max(max, segment.to_chainage_m), -Infinity);
  return [...new Set(segments.map(formatTrackAndRail))].map((name) => {
    const railSegments = segments.filter((segment) => formatTrackAndRail(segment) === name);
    const testedM = sumLengthsM(railSegments.filter((segment) => segment.tested));
    const uncertainM = sumLengthsM(
      railSegments.filter((segment) => segment.tested && segment.unsure),
    );
    const description = `: ${formatDistance(testedM)} tested${uncertainM ? ` (${formatDistance(uncertainM)} of it with the place unsure)` : ""}, ${formatDistance(sumLengthsM(railSegments) - testedM)} not`;
    return h(
      "li.covered",
      h("p", h("b", name), description),
      createCoverageBar(railSegments, minM, maxM),
    );
  });
}

function createGapRow(segment) {
  const description = [
    formatTrackAndRail(segment),
    formatReason(segment.reason),
    segment.time && formatTime(segment.time),
  ]
    .filter(Boolean)
    .join(" · ");
  return h(
    "li",
    h(
      segment.run ? "a.row" : ".row",
      segment.run && { href: buildLink(`records/run/${segment.run}`) },
      h("span", h("b", formatInterval(segment)), h("small", description)),
      h("b.far", formatDistance(getLengthM(segment))),
    ),
  );
}

export function createCoverageView() {
  const lineSelect = createSelect("line", []);
  const form = createFilterForm(
    createField("Line", lineSelect),
    createDateField("Only runs since", "since"),
  );
  const list = h(".list");
  const load = createLoader(list);

  function show({ query }) {
    const parameters = { line: query.line, since: getDateRange(query).since };
    const offset = PAGE_SIZE * (Number(query.page) || 0);
    setFormValues(form, query);
    load(
      async () =>
        (await populateLineSelect(lineSelect, query)) && fetchJson("line-coverage", parameters),
      (segments) => {
        if (!segments?.length) {
          return h(
            "p.empty",
            segments ? "No run on this line has a start km or a post." : "No run names a line yet.",
          );
        }
        const gaps = segments
          .filter((segment) => !segment.tested)
          .sort((a, b) => getLengthM(b) - getLengthM(a));
        return [
          h(
            "ul",
            renderSummary(segments),
            h("li", h("h3", "Not tested, longest first")),
            gaps.slice(offset, offset + PAGE_SIZE).map(createGapRow),
          ),
          createPager(query, gaps.length, "gap"),
          h("p.tools", createDownloadLinks("line-coverage", ["csv", "geojson"], parameters)),
        ];
      },
    );
  }
  return {
    element: h(".records", createTabs("records/coverage"), h("section.card.index", form, list)),
    show,
  };
}
