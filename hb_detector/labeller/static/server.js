// HTTP requests to the server. A request with a `body` is a POST.

import { showError } from './dom.js';

export const source = await (await fetch('/api/source')).json();

const throwNetworkError = () => {
  throw new Error('The server is not responding. Restart hb-detector label.');
};

// A thrown error has a `status` if the server responded.
export async function sendRequest(path, body) {
  const options = body && {
    method: 'POST',
    headers: { 'Content-Type': 'application/json' },
    body: JSON.stringify(body),
  };
  const response = await fetch(`${source.api}/${path}`, options).catch(throwNetworkError);
  if (response.ok) return response;
  const hasSourceChanged = response.status === 404 && !path.startsWith('frames');
  const { error } = await response.json().catch(throwNetworkError);
  const message = hasSourceChanged ? 'The server now serves another source. Reload the page.' : error;
  throw Object.assign(new Error(message), { status: response.status });
}

export const fetchJson = async (path, body) => (await sendRequest(path, body)).json().catch(throwNetworkError);

// Wrap `task` so that runs never overlap. A call resolves after a run that started after it.
export function coalesceCalls(task) {
  let lastRun = Promise.resolve();
  let nextRun = null;
  return () => {
    nextRun ??= lastRun.then(() => {
      nextRun = null;
      return task().catch(showError);
    });
    lastRun = nextRun;
    return nextRun;
  };
}
