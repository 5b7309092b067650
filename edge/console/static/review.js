// The review queue, most severe first. One tap or key reviews a finding and opens the next.

import { fetchJson } from "./api.js";
import { $, createField, createSelect, h, setChildren } from "./dom.js";
import { clickJudgementButton, createFindingCard, JUDGEMENT_BY_KEY } from "./finding.js";
import { showNotice } from "./forms.js";
import {
  createDateField,
  createFilterForm,
  createLoader,
  createPager,
  getDateRange,
  setFormValues,
} from "./lists.js";
import { buildLinkWithQuery, updateQuery } from "./router.js";
import {
  createChip,
  createSeverityChip,
  createTrendChip,
  formatCount,
  formatLocation,
  formatName,
  formatTime,
} from "./format.js";

const STATES = [
  ["", "Unreviewed"],
  ["confirmed", "Confirmed"],
  ["watch", "Watch"],
  ["false", "False"],
  ["all", "All"],
];
const WIDE_LAYOUT = matchMedia("(min-width: 900px)");
const LIST_REFRESH_INTERVAL_MS = 2000;

function createQueueRow(finding) {
  const locationText = [finding.line, formatLocation(finding)].filter(Boolean).join(", ");
  const element = h(
    "a.row",
    { href: buildLinkWithQuery({ id: finding.id }) },
    h(
      "span",
      h("b", formatName(finding.class)),
      h("small", locationText),
      h("small", formatTime(finding.time)),
    ),
    h(
      "span.chips",
      createSeverityChip(finding),
      createTrendChip(finding.trend),
      finding.judgement && createChip(finding.judgement),
    ),
  );
  element.dataset.id = finding.id;
  return h("li", element);
}

export function createReviewView() {
  const lineSelect = createSelect("line", [["", "All lines"]]);
  const runSelect = createSelect("run", [["", "All runs"]]);
  const form = createFilterForm(
    createField("State", createSelect("state", STATES)),
    createField("Line", lineSelect),
    createField("Run", runSelect),
    createDateField("From", "since"),
    createDateField("To", "until"),
  );
  const [summary, list, detail] = [h("summary"), h(".list"), h(".detail")];
  const element = h(
    ".split.review",
    h("section.card.index", h("details", summary, form), list),
    detail,
  );
  const [loadList, loadDetail] = [createLoader(list), createLoader(detail)];
  let query = {};
  let findings = [];
  let listedKey = null;
  let openedId;
  let lastUpdateKey = null;
  let listedAtMs = 0;

  async function loadFilterOptions() {
    const [names, recent] = await Promise.all([
      fetchJson("lines"),
      fetchJson("records", { limit: 30 }),
    ]);
    const listedRuns = recent.runs.filter((run) => !run.is_reference && !run.reanalyses);
    if (query.run && !listedRuns.some((run) => run.run === query.run)) {
      listedRuns.push(await fetchJson(`runs/${query.run}`));
    }
    setChildren(
      lineSelect,
      lineSelect.firstChild,
      [...new Set([...names, query.line])].map((value) => value && h("option", { value }, value)),
    );
    setChildren(
      runSelect,
      runSelect.firstChild,
      listedRuns.map((run) =>
        h("option", { value: run.run }, `${run.name}, ${formatTime(run.time)}`),
      ),
    );
    setFormValues(form, query);
  }

  function highlightSelectedRow() {
    for (const row of list.querySelectorAll(".row")) {
      row.ariaCurrent = row.dataset.id === query.id ? "true" : null;
    }
    $("[aria-current]", list)?.scrollIntoView({ block: "nearest" });
  }

  async function showList() {
    const { state, line, run, page } = query;
    const isFiltered = line || run || query.since || query.until || state;
    listedAtMs = performance.now();
    const scrollTop = $("ul", list)?.scrollTop ?? 0;
    await loadList(
      () =>
        Promise.all([
          fetchJson("findings", { state, line, run, page, ...getDateRange(query) }),
          fetchJson("unreviewed", { run }),
        ]),
      ([result, unreviewed]) => {
        findings = result.findings;
        setChildren(
          summary,
          h(
            "span",
            h("b", `Unreviewed${run ? " in this run" : ""}: `),
            `${formatCount(unreviewed.alarms, "alarm")}, ${formatCount(unreviewed.indications, "indication")}`,
          ),
          createChip(isFiltered ? "Filtered" : "Filter", isFiltered ? "doubt" : "plain"),
        );
        return [
          h(
            "ul",
            findings.map(createQueueRow),
            !findings.length &&
              h(
                "li.empty",
                result.total
                  ? "This page is past the end."
                  : state
                    ? "Nothing fits."
                    : "Nothing is left to review here.",
              ),
          ),
          createPager(query, result.total, "finding"),
        ];
      },
    );
    $("ul", list)?.scrollTo(0, scrollTop);
    highlightSelectedRow();
    if (!query.id && findings.length && WIDE_LAYOUT.matches && element.isConnected) {
      updateQuery({ id: findings[0].id }, true);
    }
  }

  const getNeighbour = (offset) =>
    findings[findings.findIndex((candidate) => candidate.id === query.id) + offset];
  const selectNeighbour = (offset) =>
    getNeighbour(offset) && updateQuery({ id: getNeighbour(offset).id });

  async function handleJudgement(finding, judgement, { verdict, amendment }) {
    showNotice(
      [
        `${formatName(finding.class)} at ${formatLocation(finding)}: ${judgement}.`,
        amendment && "It is an amendment after the signature.",
        verdict &&
          judgement === "false" &&
          `The verdict “${formatName(verdict)}” stands: a review does not change it.`,
      ]
        .filter(Boolean)
        .join(" "),
    );
    dispatchEvent(new Event("reviewed"));
    if (query.id !== finding.id || !element.isConnected) return;
    let next = getNeighbour(1);
    await showList();
    next ??= findings.find((candidate) => !candidate.judgement);
    if (query.id === finding.id && element.isConnected) updateQuery({ id: next?.id ?? null });
  }

  function showDetail() {
    setChildren(detail);
    if (!query.id) {
      return loadDetail(
        async () => null,
        () => null,
      );
    }
    const navigationButtons = h(
      "span.steps",
      h("button", { ariaLabel: "The one before", onclick: () => selectNeighbour(-1) }, "↑"),
      h("button", { ariaLabel: "The next", onclick: () => selectNeighbour(1) }, "↓"),
    );
    return loadDetail(
      () => fetchJson(`alarms/${encodeURIComponent(query.id)}`),
      (finding) =>
        createFindingCard(finding, {
          navigationButtons,
          onJudged: (...args) => handleJudgement(finding, ...args),
          onSelect: ({ id }) => updateQuery({ id }),
        }),
    );
  }

  function show(route) {
    query = route.query;
    const listKey = JSON.stringify({ ...query, id: null });
    element.classList.toggle("open", Boolean(query.id));
    setFormValues(form, query);
    if (listedKey === null || (query.run && runSelect.value !== query.run)) {
      loadFilterOptions().catch(() => {});
    }
    if (listKey !== listedKey || !query.id) showList();
    if (query.id !== openedId) showDetail();
    [listedKey, openedId] = [listKey, query.id];
    highlightSelectedRow();
  }

  function update({ status }) {
    const updateKey = `${status?.counts.alarm} ${status?.counts.indication} ${status?.counts.review}`;
    if (
      lastUpdateKey !== null &&
      updateKey !== lastUpdateKey &&
      performance.now() - listedAtMs < LIST_REFRESH_INTERVAL_MS
    ) {
      return;
    }
    if (lastUpdateKey !== null && updateKey !== lastUpdateKey) showList();
    lastUpdateKey = updateKey;
  }

  function handleKeyDown(event) {
    const isTyping = event.target.matches("input, select, textarea");
    const key = event.key.toLowerCase();
    if (isTyping || event.repeat || event.ctrlKey || event.metaKey || event.altKey || $(".veil")) {
      return;
    }
    const offset = { arrowup: -1, arrowdown: 1 }[key];
    if (offset || JUDGEMENT_BY_KEY[key]) event.preventDefault();
    if (offset) selectNeighbour(offset);
    else if (JUDGEMENT_BY_KEY[key]) clickJudgementButton(JUDGEMENT_BY_KEY[key]);
  }

  addEventListener("keydown", handleKeyDown);
  return { element, show, update, close: () => removeEventListener("keydown", handleKeyDown) };
}
