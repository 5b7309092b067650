// The defect register of a line, and the history of one defect.

import { fetchJson } from "./api.js";
import { createDefinitionList, createField, createSelect, h, setChildren } from "./dom.js";
import { createAnnotationRow } from "./finding.js";
import { createNameField, createNoteField, openDialog, showNotice } from "./forms.js";
import { createFilterForm, createLoader, createPager, setFormValues } from "./lists.js";
import { createDefectRow, createDownloadLinks, createTabs } from "./records.js";
import { buildLink, buildLinkWithQuery, updateQuery } from "./router.js";
import {
  capitalise,
  createChip,
  createSeverityChip,
  createTrendChip,
  formatLandmarkOffset,
  formatLocation,
  formatName,
  formatTime,
} from "./format.js";

const STATES = ["open", "watched", "clamped", "repaired", "false"];
const TRENDS = ["new", "grown", "unchanged", "not_seen_again", "not_tested_since"];
const createFilterOptions = (names) => [
  ["", "Any"],
  ...names.map((name) => [name, formatName(name)]),
];

// Fill the line selector. Return whether the query names a line; if not, navigate to the first.
export async function populateLineSelect(select, query) {
  const names = await fetchJson("lines");
  const matchingName = names.find((name) => name.toLowerCase() === query.line?.toLowerCase());
  setChildren(
    select,
    [...names, !matchingName && query.line].map((value) => value && h("option", { value }, value)),
  );
  select.value = matchingName ?? query.line ?? "";
  if (!query.line && names.length && select.isConnected) updateQuery({ line: names[0] }, true);
  return Boolean(query.line);
}

function openStateDialog(defect, onSaved) {
  openDialog({
    title: `${capitalise(formatName(defect.class))} at ${formatLocation(defect)}`,
    fields: [
      createField(
        "State",
        createSelect(
          "state",
          STATES.map((name) => [name, name]),
          defect.state,
        ),
      ),
      createNameField(),
      createNoteField(),
    ],
    action: "Save",
    async save(values, post) {
      await post(`defects/${defect.id}/state`, values);
      showNotice(`It is now ${values.state}.`);
      onSaved();
    },
  });
}

function createVisitRow(visit) {
  const id = (visit.alarms ?? visit.indications)[0];
  const size = [
    `${visit.extent_mm} mm`,
    "amplitude_db" in visit && `${visit.amplitude_db} dB`,
    !visit.alarms && "an indication",
  ];
  return h(
    "li",
    h(
      "a.row",
      { href: buildLink("review", { id, run: visit.run, state: "all" }) },
      h("span", h("b", formatTime(visit.time)), h("small", size.filter(Boolean).join(", "))),
      h("span.chips", createTrendChip(visit.trend)),
    ),
  );
}

function createDefectCard(defect, onSaved) {
  const candidateLinks = defect.maybe?.map((id) =>
    h("a", { href: buildLinkWithQuery({ id }) }, `${id} `),
  );
  return h(
    "article.card.finding",
    h(
      "header",
      h(
        "a.button.to-list",
        { href: buildLinkWithQuery({ id: null }), ariaLabel: "To the list" },
        "‹",
      ),
      h(
        "h2",
        capitalise(formatName(defect.class)),
        h("small", [defect.line, formatLocation(defect)].filter(Boolean).join(", ")),
      ),
      h(
        "span.chips",
        createSeverityChip(defect),
        createTrendChip(defect.trend),
        createChip(defect.state),
      ),
    ),
    h(
      ".body",
      h(
        ".evidence",
        h(
          ".plot",
          h("img.vendor", {
            src: `/api/alarms/${defect.finding}/picture.png`,
            alt: "Its latest B-scan",
          }),
        ),
      ),
      h(
        ".aside",
        h(
          "",
          createDefinitionList([
            ["Id", defect.id],
            ["Find it", formatLandmarkOffset(defect)],
            ["Depth", `${defect.depth_mm} mm`],
            ["Reopened", defect.reopened && `seen again after it was closed as ${defect.reopened}`],
            [
              "Unsure",
              defect.unsure && [
                "its runs could not be laid over each other",
                candidateLinks && [". It may be ", candidateLinks],
              ],
            ],
          ]),
          h("h3", "Seen"),
          h("ul", defect.visits.toReversed().map(createVisitRow)),
          h(
            "ul.words",
            defect.words.map((annotation) => createAnnotationRow(annotation)),
          ),
        ),
      ),
    ),
    h(
      "p.buttons",
      h("button.main", { onclick: () => openStateDialog(defect, onSaved) }, "Set its state"),
    ),
  );
}

export function createRegisterView() {
  const lineSelect = createSelect("line", []);
  const form = createFilterForm(
    createField("Line", lineSelect),
    createField("State", createSelect("state", createFilterOptions(STATES))),
    createField("Trend", createSelect("trend", createFilterOptions(TRENDS))),
  );
  const [list, detail] = [h(".list"), h(".detail")];
  const split = h(".split", h("section.card.index", form, list), detail);
  const [loadList, loadDetail] = [createLoader(list), createLoader(detail)];

  function show(route) {
    const { query } = route;
    const { line, state, trend, page, id } = query;
    const parameters = { line, state, trend };
    split.classList.toggle("open", Boolean(id));
    setFormValues(form, query);
    loadList(
      async () =>
        (await populateLineSelect(lineSelect, query)) &&
        fetchJson("defects", { ...parameters, page }),
      (result) => {
        if (!result) {
          return h(
            "p.empty",
            "No run names a line yet. A wheel's defects are in its history: open one of its records.",
          );
        }
        const rows = result.defects.map((defect) =>
          createDefectRow(defect, buildLinkWithQuery({ id: defect.id })),
        );
        for (const { firstChild } of rows) {
          firstChild.ariaCurrent = firstChild.dataset.id === id ? "true" : null;
        }
        return [
          h("ul", rows, !rows.length && h("li.empty", "Nothing fits.")),
          createPager(query, result.total, "defect"),
          h("p.tools", createDownloadLinks("defects", ["csv", "geojson"], parameters)),
        ];
      },
    );
    loadDetail(
      async () => id && fetchJson(`defects/${encodeURIComponent(id)}`),
      (defect) =>
        defect ? createDefectCard(defect, () => show(route)) : h("p.empty", "Choose a defect."),
    );
  }
  return { element: h(".records", createTabs("records/defects"), split), show };
}
