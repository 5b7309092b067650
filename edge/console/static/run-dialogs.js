// Dialogs that start, end, mark and sign a run.

import { buildUrl, fetchJson } from "./api.js";
import { $, createField, createSelect, h } from "./dom.js";
import { createNameField, createNoteField, openDialog, showNotice } from "./forms.js";
import { formatCount, formatKm } from "./format.js";

const POSITION_TIMEOUT_MS = 3000;
const createTextInput = (name, value = "") => h("input", { name, value, maxLength: 200 });
const createNumberInput = (name) =>
  h("input", { name, type: "number", step: "any", inputMode: "decimal" });

export function openStartRunDialog({ status, run }) {
  const defaults = run?.is_reference ? {} : (run?.about ?? {});
  openDialog({
    title: "Start a run",
    warning:
      status.run && `“${run?.name ?? status.run}” is still open. Starting a new run ends it.`,
    fields: [
      createField("Line", createTextInput("line", defaults.line)),
      createField("Track", createTextInput("track", defaults.track)),
      createField("Km where the trolley stands", createNumberInput("start_km")),
      createField(
        "Going towards",
        createSelect(
          "direction",
          [
            ["up", "higher km"],
            ["down", "lower km"],
          ],
          defaults.direction,
        ),
      ),
      createField(
        "Rail 0 is on the",
        createSelect(
          "side",
          [
            ["", "not stated"],
            ["left", "left rail"],
            ["right", "right rail"],
          ],
          defaults.side,
        ),
      ),
      createField("Operator", createTextInput("operator", defaults.operator)),
    ],
    action: "Start",
    async save(values, post) {
      await post("start", values);
      showNotice("The run has started.");
    },
  });
}

export function openEndRunDialog({ status, run, pass_again_count }) {
  openDialog({
    title: `End “${run?.name ?? "this run"}”?`,
    warning:
      pass_again_count > 0 && `${formatCount(pass_again_count, "part")} of it will stay untested.`,
    action: "End",
    async save(_, post) {
      await post(buildUrl("end", { run: status.run }), {});
      showNotice("The run has ended.");
    },
  });
}

// The position is captured when the dialog opens, however far the trolley moves during typing.
export function openMarkDialog({ status }) {
  const { run, stretch, position_mm, chainage_m } = status;
  const positionPromise = fetchJson("here", {}, POSITION_TIMEOUT_MS).catch(() => ({
    run,
    stretch,
    position_mm,
    chainage_m,
  }));
  const textInput = createTextInput("text");
  const forceField = createField(
    "That km is right",
    h("input", { name: "force", type: "checkbox" }),
  );
  textInput.dataset.requiredMessage = "Say what is here.";
  forceField.hidden = true;
  const form = openDialog({
    title: "Mark this place",
    fields: [
      createField("What is here", textInput),
      createField("Km, at a post", createNumberInput("km")),
      forceField,
    ],
    action: "Save",
    async save(values, post) {
      const { chainage_m, ...position } = await positionPromise;
      const { events } = await post("mark", { ...values, ...position }).catch((error) => {
        if (!error.message.includes("--force")) throw error;
        forceField.hidden = false;
        throw new Error(
          error.message
            .replace(/: if the km is right.*/, ". If the km is right, tick the box.")
            .replace("--direction", "direction"),
        );
      });
      const landmark = events.findLast((event) => event.event === "landmark");
      const locationText =
        "chainage_m" in landmark
          ? `km ${formatKm(landmark.chainage_m)}`
          : `${(landmark.position_mm / 1000).toFixed(2)} m`;
      showNotice(
        landmark.class === "mark"
          ? `Marked “${landmark.text}” at ${locationText}.`
          : `“${landmark.text}” is marked at the next step.`,
      );
    },
  });
  positionPromise.then(
    ({ chainage_m }) =>
      chainage_m != null && ($("h2", form).textContent = `Mark km ${formatKm(chainage_m)}`),
  );
}

export async function openSignDialog(run, onSaved) {
  const { unreviewed, reviews, amendments, in_doubt } = await fetchJson(`runs/${run.run}`).catch(
    () => run,
  );
  openDialog({
    title: `Sign “${run.name}”`,
    warning: [
      unreviewed.alarms > 0 &&
        `“${run.name}” has ${formatCount(unreviewed.alarms, "alarm")} that nobody has reviewed.`,
      in_doubt && "It is in doubt: the next reference check failed.",
      reviews.length > 0 &&
        `${reviews[0].name} has signed it already, with ${formatCount(amendments.length, "amendment")} since.`,
    ]
      .filter(Boolean)
      .join(" "),
    fields: [createNameField(), createNoteField()],
    action: "Sign",
    async save(values, post) {
      await post(`runs/${run.run}/reviews`, { ...values, judgement: "signed" });
      showNotice(`“${run.name}” is signed.`);
      onSaved();
    },
  });
}
