// Synchronisation with the server, and its jobs.

import { $, showMessage } from './dom.js';
import { store } from './labels.js';
import { loadPredictions } from './navigation.js';
import { coalesceCalls, fetchJson, source } from './server.js';
import { publish, view } from './state.js';

const JOB_POLL_MS = 200;
const IDLE_POLL_MS = 700;

const awaitedJobIds = new Set(); // of the jobs whose result this tab reports
const ownJobIds = new Set(); // of those that it started, whose changes it can undo

async function reportFinishedJobs(jobIds) {
  for (const id of jobIds.filter((other) => other !== view.job?.id)) {
    const { result } = await fetchJson(`jobs/${id}`);
    awaitedJobIds.delete(id);
    if (!result) showMessage('The job was lost when the server stopped. Start it again.', true);
    else if (result.message) showMessage(result.message, result.has_failed);
    if (result && ownJobIds.delete(id)) store.recordChanges(result.changes);
    loadPredictions();
  }
}

// Send the unsent edits, then fetch the changes by jobs and other tabs.
export const synchronize = coalesceCalls(async () => {
  const [previousModels, wasDisconnected] = [view.models, view.connectionError];
  try {
    await store.sendEdits();
    const jobIds = [...awaitedJobIds]; // before the request, whose response may predate a later job
    const { revision, job, models } = await fetchJson('state');
    await store.fetchRevision(revision);
    Object.assign(view, { job, models, connectionError: '' });
    if (job) awaitedJobIds.add(job.id);
    await reportFinishedJobs(jobIds);
    if (wasDisconnected || models[0]?.id !== previousModels[0]?.id) loadPredictions();
  } catch (error) {
    view.connectionError = error.message;
  }
  publish(JSON.stringify(view.models) === JSON.stringify(previousModels) ? 'status' : 'labels');
});

export async function pollServer() {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, view.job && !view.connectionError ? JOB_POLL_MS : IDLE_POLL_MS));
    await synchronize();
  }
}

async function waitUntilSaved() {
  await synchronize();
  if (view.connectionError) throw new Error(view.connectionError);
}

export async function startJob(name) {
  await waitUntilSaved();
  const { id } = await fetchJson(name, {});
  awaitedJobIds.add(id);
  ownJobIds.add(id);
  showMessage('');
  await synchronize();
}

export async function stopJob() {
  const { id } = view.job;
  $('stage-name').textContent = 'Stopping…';
  await fetchJson(`jobs/${id}/stop`, {});
  await synchronize();
}

export async function saveModel() {
  await waitUntilSaved();
  try {
    await fetchJson('save', {});
  } catch (error) {
    if (error.status !== 409) throw error;
    if (!confirm(`${error.message} Replace it?`)) return;
    await fetchJson('save', { replace: true });
  }
  showMessage(`Saved the model as ${source.model_path}`);
  await synchronize();
}

store.onEdit = synchronize;
