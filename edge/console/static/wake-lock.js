// The screen wake lock. Browsers grant it only over HTTPS or on localhost, and release it whenever
// the page is hidden.

const RETRY_INTERVAL_MS = 5000;
let lock = null;
let requestedAtMs = -Infinity;

export const hasWakeLock = () => Boolean(lock && !lock.released);

export async function updateWakeLock(isRequired) {
  if (!isRequired) {
    lock?.release();
    [lock, requestedAtMs] = [null, -Infinity];
  } else if (
    !hasWakeLock() &&
    !document.hidden &&
    performance.now() - requestedAtMs > RETRY_INTERVAL_MS
  ) {
    requestedAtMs = performance.now();
    lock = await navigator.wakeLock?.request("screen").catch(() => null);
  }
}
