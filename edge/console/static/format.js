// Formats events, locations and quantities for display.

import { h } from "./dom.js";

const UNCERTAIN_SUFFIX = " (place unsure)";
const MAX_REPEATED_REASONS = 2;
export const formatName = (name) => name?.replaceAll("_", " ") ?? "";
export const capitalise = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const formatKm = (metres) => (metres / 1000).toFixed(4);
export const formatCount = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const formatRailName = ({ side, rail }) => (side ? `${side} rail` : `rail ${rail ?? 0}`);
export const getTimeZone = () => Intl.DateTimeFormat().resolvedOptions().timeZone;

export function formatTime(time) {
  const options = {
    year: "numeric",
    month: "short",
    day: "numeric",
    hour: "2-digit",
    minute: "2-digit",
  };
  return new Date(time).toLocaleString("en-GB", { ...options, timeZoneName: "short" });
}

export function formatDistance(metres) {
  const lengthM = Math.abs(metres);
  return lengthM >= 1000
    ? `${(lengthM / 1000).toFixed(2)} km`
    : `${lengthM.toFixed(lengthM < 10 ? 1 : 0)} m`;
}

export function formatLocation(event) {
  if (event.test) return "a test, and no flaw";
  if ("angle_deg" in event) return `${event.wheel ?? "wheel"} at ${event.angle_deg}°`;
  const position =
    "chainage_m" in event
      ? `km ${formatKm(event.chainage_m)}`
      : `${(event.position_mm / 1000).toFixed(2)} m into the run`;
  return `${position}, ${formatRailName(event)}${(event.event ? event.unsure : event.place_unsure) ? UNCERTAIN_SUFFIX : ""}`;
}

export function formatInterval(interval) {
  if ("from_deg" in interval) return `${interval.from_deg}° to ${interval.to_deg}°`;
  if (!("from_chainage_m" in interval)) {
    return `${(interval.from_mm / 1000).toFixed(1)} to ${(interval.to_mm / 1000).toFixed(1)} m`;
  }
  return `km ${formatKm(interval.from_chainage_m)} to ${formatKm(interval.to_chainage_m)}${interval.unsure ? UNCERTAIN_SUFFIX : ""}`;
}

export function formatLandmarkOffset({ landmark, from_landmark_mm, walk }) {
  const directionText = { up: " towards higher km", down: " towards lower km" }[walk] ?? "";
  return (
    landmark &&
    `${(Math.abs(from_landmark_mm) / 1000).toFixed(2)} m from ${landmark}${directionText}`
  );
}

const REASON_TEXTS = {
  edge: "an end that not all beams crossed",
  lost_frames: "data was lost",
  overspeed: "too fast",
  encoder: "encoder trouble",
  coupling: "no coupling",
  noise: "too much noise",
  silent_channel: "a probe was silent",
  gain: "gain had fallen",
  repeating: "the data repeated",
  reference: "the reference check failed",
  restart: "a restart",
  engine: "the engine failed",
  instrument: "the instrument does not fit its profile",
  chainage_differs: "a later run counts this rail at other kilometres",
  plc_silent: "the PLC is silent",
};
export const formatReason = (code) => REASON_TEXTS[code] ?? formatName(code);

// A verdict's reason has the form "code: detail".
export function formatVerdictReason(text) {
  const [code, ...detail] = text.split(": ");
  return code === "flaw"
    ? formatName(detail.join(": "))
    : `${formatReason(code)}: ${detail.join(": ")}`;
}

function summariseReasons(texts) {
  const generaliseReason = (text) => text.replace(/: .*, on /, ": in many places, on ");
  const isCommon = (text) =>
    texts.filter((otherText) => generaliseReason(otherText) === generaliseReason(text)).length >
    MAX_REPEATED_REASONS;
  return [...new Set(texts.map((text) => (isCommon(text) ? generaliseReason(text) : text)))]
    .map(formatVerdictReason)
    .join("; ");
}

// Return the outcome of a run or a wheel job: its tone (a CSS class), a label and the detail.
export function describeOutcome(run) {
  const verdict = run.verdicts.at(-1);
  const detail = summariseReasons(verdict?.reasons ?? []);
  if (run.check?.passed) return { tone: "good", text: "Reference passed", detail: "" };
  if (run.check) {
    return {
      tone: "doubt",
      text: "Reference failed",
      detail: `Missed: ${run.check.missed.join("; ")}`,
    };
  }
  if (verdict?.test) {
    return {
      tone: "test",
      text: `Test: forced ${formatName(verdict.verdict)}`,
      detail: "No wheel was inspected.",
    };
  }
  if (verdict?.verdict === "not_decidable") {
    return {
      tone: "doubt",
      text: run.is_reference ? "Reference not decidable" : "Not decidable",
      detail,
    };
  }
  if (verdict?.verdict === "not_ok") return { tone: "bad", text: "Not OK", detail };
  if (run.in_doubt) {
    return { tone: "doubt", text: "In doubt", detail: "The next reference check failed." };
  }
  if (verdict) return { tone: "good", text: "OK", detail };
  if (run.ended) return { tone: "plain", text: "Ended", detail };
  return {
    tone: "plain",
    text: run.is_reference ? "Reference check running" : run.task === "wheel" ? "Scanning" : "Open",
    detail,
  };
}

const TONE_SYMBOLS = { good: "✓ ", bad: "▲ ", doubt: "✕ " };
export const formatOutcome = ({ tone, text }) => `${TONE_SYMBOLS[tone] ?? ""}${text}`;
export const createChip = (text, tone = "plain") => h(`span.chip.${tone}`, text);
export const createSeverityChip = ({ event, by, severity }) =>
  event === "indication" && by !== "person"
    ? createChip("indication")
    : createChip(severity, severity);
export const createTrendChip = (trend) =>
  trend && createChip(formatName(trend), { grown: "bad", new: "doubt" }[trend]);
