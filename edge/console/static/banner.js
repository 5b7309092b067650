// The device's status banner, shown above every view and dialog.

import { fetchJson } from "./api.js";
import { $ } from "./dom.js";
import { buildLink } from "./router.js";
import { playAlarmSound, playFaultSound } from "./sound.js";
import {
  capitalise,
  describeOutcome,
  formatLocation,
  formatName,
  formatOutcome,
  formatReason,
} from "./format.js";

const STALE_TIMEOUT_MS = 1800;
const FAULT_SOUND_INTERVAL_MS = 3000;
let live = null;
let lastHeartbeatMs = performance.now();
let lastSoundMs = 0;

// In a wheel cell, a job without a verdict stays on the banner until the next job starts.
function getBannerState({ status, run }) {
  const faults = status.faults.map((text) =>
    capitalise(text.replace(/(?<=going untested: )\w+$/, formatReason)),
  );
  const outcome = run && describeOutcome(run);
  const isUndecided = outcome?.tone === "doubt" && (status.task === "wheel" || run.is_reference);
  const detail = [...faults, isUndecided && `${run.name}: ${outcome.detail}`]
    .filter(Boolean)
    .join(" · ");
  if (status.state === "alarm" && !run?.is_reference) return ["alarm", "▲ Alarm", detail];
  if (isUndecided) return ["fault", formatOutcome(outcome), detail];
  if (faults.length) return ["fault", "✕ Fault", detail];
  if (run?.is_reference) {
    return ["ready", run.ended ? "✓ Ready" : outcome.text, run.ended ? `${outcome.text}.` : ""];
  }
  return ["ready", "✓ Ready", ""];
}

function renderBanner() {
  const nowMs = performance.now();
  const isStale = nowMs - lastHeartbeatMs > STALE_TIMEOUT_MS;
  if (live?.office || (!isStale && !live)) return;
  const [state, title, detail] = isStale
    ? ["stale", "? No data", "The box does not answer. What is shown is old."]
    : getBannerState(live);
  $("#banner").className = state;
  if ($("#state").textContent !== title) $("#state").textContent = title;
  if ($("#cause").textContent !== detail) $("#cause").textContent = detail;
  document.body.classList.toggle("stale", isStale);
  if ((isStale || state === "fault") && nowMs - lastSoundMs > FAULT_SOUND_INTERVAL_MS) {
    lastSoundMs = nowMs;
    playFaultSound();
  }
}

// sessionStorage holds the device's alarm count at this tab's last dismissal, to survive a reload.
const countUnseenAlarms = () =>
  (live.status.counts.alarm ?? 0) - Number(sessionStorage.getItem("alarms"));
function dismissAlarms() {
  sessionStorage.setItem("alarms", live.status.counts.alarm ?? 0);
  $("#news").hidden = true;
}

// The notification stays visible in every view until it is clicked.
async function announceAlarm(id) {
  const alarm = await fetchJson(`alarms/${id}`).catch(() => null);
  if (live.status.last_alarm !== id) return;
  if (alarm?.record?.is_reference) return $("#news").hidden && dismissAlarms();
  const summary = alarm ? `: ${formatName(alarm.class)}, ${formatLocation(alarm)}` : "";
  const hasMore = countUnseenAlarms() > 1;
  const textContent = `▲ New alarm${summary}${hasMore ? `, and ${countUnseenAlarms() - 1} more` : ""}`;
  Object.assign($("#news"), { textContent, href: buildLink("review", { id }), hidden: false });
}

export function updateBanner(latest) {
  const [previousStatus, status] = [live?.status, latest.status];
  live = latest;
  $("#banner").hidden = Boolean(latest.office);
  if (!status) return;
  if (status.beat !== previousStatus?.beat) lastHeartbeatMs = performance.now();
  if (sessionStorage.getItem("alarms") === null) dismissAlarms();
  else if (countUnseenAlarms() < 0) sessionStorage.setItem("alarms", 0); // the daemon has restarted
  const isNewAlarm = status.last_alarm && status.last_alarm !== previousStatus?.last_alarm;
  if (isNewAlarm && previousStatus) playAlarmSound();
  if (isNewAlarm && (previousStatus || countUnseenAlarms() > 0)) announceAlarm(status.last_alarm);
  else if (
    previousStatus &&
    status.task === "wheel" &&
    status.run &&
    status.run !== previousStatus.run
  ) {
    dismissAlarms();
  }
  renderBanner();
}

$("#news").onclick = dismissAlarms;
setInterval(renderBanner, 200);
