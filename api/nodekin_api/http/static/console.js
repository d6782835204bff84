// The state of the console, and its requests. It uses only the reads of the public API.
import { Filters } from "./filters.js";
import * as views from "./views.js";

const { createElement, getElement, showMessage } = views;
const MATCH_COUNT = 11;
const HIT_COUNT = 10;
const MAX_ABLATED_PICKS = 32;
const STATUS_INTERVAL_MS = 5000;
const SEARCH_DELAY_MS = 120;

let apiKey = "";
let view = null; // the selected relation, with the types and columns that it determines
let matches = [];
let hits = [];
const picks = new Map(); // titles by id
const filters = new Filters(() => updateHits());

async function sendRequest(route, body, signal) {
  const headers = { "content-type": "application/json", ...(apiKey && { authorization: `Bearer ${apiKey}` }) };
  const method = body ? "POST" : "GET";
  const response = await fetch(`v1/${route}`, { method, headers, signal, body: body && JSON.stringify(body) });
  const content = await response.json();
  if (!response.ok) throw Object.assign(new Error(content.error), { status: response.status });
  return content;
}

/** Wraps `update`, so that a call cancels the previous one, and an error replaces the list `listId`. */
function keepLatest(listId, messageId, update) {
  let controller;
  return async () => {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    try {
      await update(signal);
    } catch (error) {
      if (signal.aborted) return;
      getElement(listId).replaceChildren();
      showMessage(messageId, error.message, true);
    }
  };
}

function selectRelation(info, relation) {
  // In a directed graph, the target of an edge aggregates from its source.
  const ends = [relation.source, relation.target];
  const [queryType, itemType] = info.directed ? ends.reverse() : ends;
  const columns = Object.entries(info.types[itemType].columns).filter(([, kind]) => kind !== "vector");
  const titleEntry =
    columns.find(([name]) => /^(title|name)$/i.test(name)) ?? columns.find(([, kind]) => kind === "text");
  const columnNames = columns.map(([name]) => name);
  view = { relation: relation.name, queryType, itemType, columns: columnNames, titleColumn: titleEntry?.[0] };
  getElement("picks-title").textContent = `A new ${queryType}`;
  matches = [];
  picks.clear();
  filters.reset(columns);
  updateMatches();
  updatePicks();
}

const updateMatches = keepLatest("matches", "search-message", async (signal) => {
  const text = getElement("search").value.trim();
  const body = { text, type: view.itemType, k: MATCH_COUNT, columns: view.columns };
  matches = (await sendRequest("search", body, signal)).results;
  showMessage("search-message", matches.length ? "" : `No ${view.itemType} matches.`);
  filters.suggestValues([...matches, ...hits]);
  renderMatches();
});

function renderMatches() {
  const createRow = (hit) => createElement("li", {}, views.createSummary(hit, view.titleColumn), createButton(hit));
  getElement("matches").replaceChildren(...matches.map(createRow));
}

function createButton(hit) {
  const title = views.getTitle(hit, view.titleColumn);
  return views.createPickButton(title, picks.has(hit.id), () => togglePick(hit.id, title));
}

function togglePick(id, title) {
  if (!picks.delete(id)) picks.set(id, title);
  updatePicks();
}

function updatePicks() {
  const chips = [...picks].map(([id, title]) => views.createChip(title, () => togglePick(id, title)));
  const hint = createElement("li", { className: "hint" }, "Pick a few nodes, and the recommendations follow.");
  getElement("picks").replaceChildren(...(chips.length ? chips : [hint]));
  const buttons = [...getElement("matches").querySelectorAll("button")];
  const focusIndex = buttons.indexOf(document.activeElement);
  renderMatches();
  getElement("matches").querySelectorAll("button")[focusIndex]?.focus();
  updateHits();
}

function buildQuery(ids) {
  const neighbors = ids.map((id) => ({ id, type: view.itemType, stored: true }));
  return { type: view.queryType, neighbors, relations: view.relation };
}

const updateHits = keepLatest("hits", "hits-message", async (signal) => {
  const nodes = [buildQuery([...picks.keys()])];
  const options = { k: HIT_COUNT, where: filters.buildWhere(), columns: view.columns, explain: true };
  const [newHits] = (await sendRequest("recommend", { nodes, type: view.itemType, ...options }, signal)).results;
  const strongestPicks = await findStrongestPicks(newHits, signal);
  const previousIds = new Set(hits.map((hit) => hit.id));
  hits = newHits;
  const contributions = hits.flatMap((hit) => views.getContributions(hit.reason));
  const maxValue = Math.max(1e-9, ...contributions.map(([, value]) => Math.abs(value)));
  const createRow = (hit) =>
    createElement(
      "li",
      { className: previousIds.size && !previousIds.has(hit.id) ? "entered" : "" },
      views.createSummary(hit, view.titleColumn),
      views.createReason(hit.reason, strongestPicks.get(hit.id), maxValue),
      createElement("span", { className: "score", title: "score" }, hit.score.toFixed(2)),
      createButton(hit),
    );
  getElement("hits").replaceChildren(...hits.map(createRow));
  showMessage("hits-message", hits.length ? "" : `No ${view.itemType} meets the filters.`);
  filters.suggestValues([...matches, ...hits]);
});

/** Returns, by hit id, the title of the pick whose removal lowers the hit's embedding score the most. */
async function findStrongestPicks(newHits, signal) {
  const ids = [...picks.keys()];
  if (ids.length < 2 || ids.length > MAX_ABLATED_PICKS || !newHits.length) return new Map();
  const nodes = ids.map((removedId) => buildQuery(ids.filter((id) => id !== removedId)));
  const among = newHits.map((hit) => hit.id);
  const body = { nodes, type: view.itemType, among, k: among.length, rerank: false };
  const { results } = await sendRequest("recommend", body, signal);
  const entries = results.flatMap((list, index) => list.map((hit) => [hit.id, picks.get(ids[index]), hit.score]));
  return new Map(entries.sort((left, right) => right[2] - left[2])); // a hit's last entry has its lowest score
}

function showWorkspace(info) {
  const select = getElement("relation");
  const labels = info.relations.map(({ source, name, target }) => `${source} – ${name} – ${target}`);
  select.replaceChildren(...labels.map((label) => new Option(label)));
  select.hidden = labels.length < 2;
  select.onchange = () => selectRelation(info, info.relations[select.selectedIndex]);
  select.onchange();
  document.querySelector("main").hidden = false;
}

async function updateStatus() {
  try {
    const info = await sendRequest("info");
    views.renderStatus(info);
    getElement("key-form").hidden = true;
    const canRecommend = info.has_store && info.relations.length > 0;
    const limitation = canRecommend ? "" : "Recommendations require a store with at least one relation.";
    showMessage("status-message", info.warning ?? limitation, true);
    if (canRecommend && !view) showWorkspace(info);
  } catch (error) {
    const needsKey = error.status === 401;
    if (needsKey) getElement("key-form").hidden = false;
    const keyMessage = apiKey ? "The server does not accept this API key." : "";
    showMessage("status-message", needsKey ? keyMessage : `The status is unavailable: ${error.message}`, true);
  }
}

getElement("key-form").onsubmit = (event) => {
  event.preventDefault();
  apiKey = getElement("key").value.trim();
  getElement("key").value = "";
  updateStatus();
};
let searchTimer;
getElement("search").oninput = () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(updateMatches, SEARCH_DELAY_MS);
};
setInterval(() => document.hidden || !getElement("key-form").hidden || updateStatus(), STATUS_INTERVAL_MS);
updateStatus();
