const READ_TIMEOUT_MS = 20_000;
const WRITE_TIMEOUT_MS = 20_000;
const NETWORK_ERROR_MESSAGE = "No answer from the box. Check the connection.";

export function buildUrl(path, query = {}) {
  const entries = Object.entries(query).filter(([, value]) => value || value === 0);
  return entries.length ? `${path}?${new URLSearchParams(entries)}` : path;
}

async function sendRequest(path, options, timeoutMs) {
  let response;
  let content;
  try {
    response = await fetch(`/api/${path}`, { ...options, signal: AbortSignal.timeout(timeoutMs) });
    if (response.status === 401) location.reload();
    content = await response.json();
  } catch {
    throw Object.assign(new Error(NETWORK_ERROR_MESSAGE), { isNetworkError: true });
  }
  if (response.ok) return content;
  const message = content.error.replace(/^the request: /, "");
  throw new Error(`${message.charAt(0).toUpperCase()}${message.slice(1)}.`);
}

export const fetchJson = (path, query, timeoutMs = READ_TIMEOUT_MS) =>
  sendRequest(buildUrl(path, query), {}, timeoutMs);

// Return a POST function for one user action. Retries share an idempotency key, so the server
// applies the action only once.
export function createIdempotentPost() {
  const idempotencyKey = crypto.getRandomValues(new Uint32Array(4)).join("-");
  return async (path, body) => {
    const headers = { "Content-Type": "application/json", "Idempotency-Key": idempotencyKey };
    try {
      return await sendRequest(
        path,
        { method: "POST", headers, body: JSON.stringify(body) },
        WRITE_TIMEOUT_MS,
      );
    } catch (error) {
      if (error.isNetworkError) error.message += " Try again: it will not be saved twice.";
      throw error;
    }
  };
}

// Wrap `task` so that calls never overlap, and only the latest pending call runs.
export function coalesceCalls(task) {
  let isRunning = false;
  let pendingArgs = null;
  return async (...args) => {
    pendingArgs = args;
    if (isRunning) return;
    isRunning = true;
    while (pendingArgs) {
      const currentArgs = pendingArgs;
      pendingArgs = null;
      await task(...currentArgs).catch(() => {});
    }
    isRunning = false;
  };
}
