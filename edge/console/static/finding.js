// The finding card: evidence, details and review buttons.

import { fetchJson } from "./api.js";
import { $, createDefinitionList, h, setChildren } from "./dom.js";
import { bindSubmitHandler, createNameField, createNoteField } from "./forms.js";
import { createRailViewer } from "./rail-viewer.js";
import { buildLink, buildLinkWithQuery } from "./router.js";
import { createCrossSection } from "./cross-section.js";
import { createWheelViewer } from "./wheel-viewer.js";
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

// The buttons start disabled, so that a double tap cannot also review the next finding.
const DEBOUNCE_MS = 500;
export const JUDGEMENT_BY_KEY = { c: "confirmed", f: "false", w: "watch" };

function renderDetails(finding) {
  const passCount =
    finding.pass &&
    new Set([finding, ...finding.sightings].map((observation) => observation.pass)).size;
  const { record } = finding;
  return createDefinitionList([
    ["Find it", formatLandmarkOffset(finding)],
    [
      "Depth",
      finding.deepest_mm
        ? `${finding.shallowest_mm} to ${finding.deepest_mm} mm`
        : `${finding.depth_mm} mm`,
    ],
    [
      "Size",
      finding.probes
        ? `${finding.length_mm} mm long, ${finding.height_mm} mm high`
        : finding.extent_mm && `${finding.extent_mm} mm long`,
    ],
    [
      "Extent",
      finding.whole_extent_mm > 2 * finding.extent_mm && `${finding.whole_extent_mm} mm in all`,
    ],
    ["Across", "across_mm" in finding && `${finding.across_mm} mm, ${finding.width_mm} mm wide`],
    [
      "Echo",
      "amplitude_db" in finding &&
        `${finding.amplitude_db} dB${finding.probes ? ` on ${finding.probes.join(", ")}` : ""}`,
    ],
    ["Passes", passCount > 1 && passCount],
    ["Code", finding.code && `${finding.code}, suggested`],
    [
      "Before",
      finding.defect &&
        h(
          "a",
          { href: buildLink("records/defects", { line: finding.line, id: finding.id }) },
          `a known defect, ${formatName(finding.trend)}`,
        ),
    ],
    [
      "Escalates",
      finding.escalates &&
        h("a", { href: buildLinkWithQuery({ id: finding.escalates }) }, "an earlier alarm"),
    ],
    [
      "Found by",
      finding.by === "person"
        ? "a person"
        : `${finding.by}, score ${finding.score}${finding.raises ? "; raised, as it has returned" : ""}`,
    ],
    [
      "Record",
      record &&
        h(
          "a",
          { href: buildLink(`records/run/${record.run}`) },
          `${record.name}, ${formatTime(record.time)}`,
        ),
    ],
  ]);
}

export function createAnnotationRow(annotation, isAmendment) {
  return h(
    "li.word",
    h("b", `${annotation.judgement ?? annotation.state}: ${annotation.name}`),
    isAmendment && createChip("amendment after the signature", "doubt"),
    h("small", formatTime(annotation.time)),
    annotation.note && h("q", annotation.note),
  );
}

function createReviewForm(finding, onJudged, reloadReviews) {
  const buttons = Object.entries(JUDGEMENT_BY_KEY).map(([key, value]) =>
    h(`button.${value}`, { value, disabled: true }, capitalise(value), h("kbd", key.toUpperCase())),
  );
  const isSigned = finding.record?.reviews.length > 0;
  const form = h(
    "form.judging",
    h(".fields", createNameField(), createNoteField()),
    h("output", isSigned && "The record is signed, so a judgement is an amendment."),
    h("p.buttons", buttons),
  );
  setTimeout(() => buttons.forEach((button) => (button.disabled = false)), DEBOUNCE_MS);
  form.onkeydown = (event) => {
    if (event.key !== "Enter" || event.target.tagName !== "INPUT") return;
    event.preventDefault(); // Enter in a field must not submit a judgement
    event.target.blur();
  };
  bindSubmitHandler(form, async (values, post, judgement) => {
    const body = { ...values, judgement, reviews_seen: finding.reviews.length };
    const response = await post(`alarms/${finding.id}/reviews`, body).catch(async (error) => {
      if (!error.isNetworkError) await reloadReviews();
      throw error;
    });
    await onJudged(judgement, response);
  });
  return form;
}

async function showEvidence(finding, evidence, aside, onSelect) {
  const isRail = "position_mm" in finding;
  const createStoredImage = () =>
    h(
      ".plot",
      h("img.vendor", {
        src: `/api/alarms/${finding.id}/picture.png`,
        alt: "The B-scan, with the finding boxed",
      }),
    );
  const viewer = await (
    isRail
      ? createRailViewer(finding.run, finding, onSelect)
      : createWheelViewer(finding.run, finding)
  ).catch(() => null);
  setChildren(
    evidence,
    viewer?.element ?? [
      createStoredImage(),
      h("p.caption", "The picture that was kept with it. Its recording is not here."),
    ],
  );
  if (!isRail) return;
  const probes =
    viewer?.probes ??
    (await fetchJson(`runs/${finding.run}/outline`).catch(() => null))?.probes ??
    [];
  aside.prepend(createCrossSection(finding, probes, finding.record?.about ?? {}));
}

export function createFindingCard(finding, { onJudged, onSelect, navigationButtons }) {
  const amendmentIds = new Set(finding.record?.amendments.map((annotation) => annotation.id));
  const createReviewRows = () =>
    finding.reviews.map((review) => createAnnotationRow(review, amendmentIds.has(review.id)));
  const evidence = h(".evidence");
  const reviewList = h("ul.words", createReviewRows());
  async function reloadReviews() {
    finding.reviews = (await fetchJson(`alarms/${finding.id}`)).reviews;
    setChildren(reviewList, createReviewRows());
  }
  const aside = h(".aside", h("", renderDetails(finding), reviewList));
  const title = h(
    "header",
    h(
      "a.button.to-list",
      { href: buildLinkWithQuery({ id: null }), ariaLabel: "To the list" },
      "‹",
    ),
    h(
      "h2",
      capitalise(formatName(finding.class)),
      h("small", [finding.line, formatLocation(finding)].filter(Boolean).join(", ")),
    ),
    h("span.chips", createTrendChip(finding.trend), createSeverityChip(finding)),
    navigationButtons,
  );
  const card = h(
    "article.card.finding",
    title,
    h(".body", !finding.test && evidence, aside),
    createReviewForm(finding, onJudged, reloadReviews),
  );
  card.dataset.id = finding.id;
  if (!finding.test) showEvidence(finding, evidence, aside, onSelect);
  return card;
}

export const clickJudgementButton = (judgement) => $(`.judging [value=${judgement}]`)?.click();
