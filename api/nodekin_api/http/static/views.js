// Builds the elements of the page. Stored values only ever become text nodes and attribute values.

const MAX_FEATURES = 4; // the contributions that are shown for each hit

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Sets the text of a message element, which is hidden if the text is empty. */
export function showMessage(id, text, isError = false) {
  Object.assign(getElement(id), { textContent: text, className: isError ? "error" : "hint", hidden: !text });
}

export function renderStatus(info) {
  const edgeCount = info.relations.reduce((sum, relation) => sum + relation.count, 0);
  const entries = [["model", `${info.architecture} · ${info.dim} dimensions · ${info.device}`, info.model]];
  if (info.has_store) {
    entries.push(
      ...Object.entries(info.types).map(([name, type]) => [`${name} nodes`, type.count, `${type.index} index`]),
      ["edges", edgeCount],
      ["writes", info.position, `${info.checkpoint_position} of them are in the checkpoint`],
      ["embeddings", info.backlog ? `${info.backlog_seconds.toFixed(1)} s behind` : "up to date"],
    );
  }
  const createEntry = ([name, value, title = ""]) =>
    createElement("div", { title }, createElement("dt", {}, name), createElement("dd", {}, value.toLocaleString()));
  getElement("status").replaceChildren(...entries.map(createEntry));
}

export function createChip(text, onRemove) {
  const button = createElement("button", { type: "button", ariaLabel: `Remove ${text}`, onclick: onRemove }, "×");
  return createElement("li", { className: "chip" }, createElement("span", { title: text }, text), button);
}

export const getTitle = (hit, titleColumn) => String(hit.columns?.[titleColumn] || hit.id);

/** Returns the title of a node, above its id and the values of its other columns. */
export function createSummary(hit, titleColumn) {
  const title = getTitle(hit, titleColumn);
  const values = Object.entries(hit.columns ?? {})
    .filter(([name, value]) => name !== titleColumn && value !== null)
    .map(([name, value]) => (typeof value === "number" ? `${name} ${value}` : [value].flat().join(", ")));
  const details = [...(title === hit.id ? [] : [hit.id]), ...values].filter(Boolean).join(" · ");
  return createElement(
    "div",
    {},
    createElement("div", { className: "title", title }, title),
    createElement("div", { className: "details", title: details }, details),
  );
}

export function createPickButton(title, isPicked, onclick) {
  const properties = { type: "button", ariaLabel: `Pick ${title}`, ariaPressed: String(isPicked), onclick };
  return createElement("button", properties, isPicked ? "Picked" : "Pick");
}

/** Returns the [name, value] of each contribution but the baseline, which all ranked hits share. */
export const getContributions = (reason) => Object.entries(reason.contributions).filter(([name]) => name !== "baseline");

/** Returns the source of a hit and its largest contributions, as bars whose full length is `maxValue`. */
export function createReason(reason, strongestPick, maxValue) {
  const { source } = reason;
  const createFeature = ([name, value]) => {
    const bar = createElement("div", { className: value < 0 ? "bar negative" : "bar" });
    bar.style.width = `${(100 * Math.abs(value)) / maxValue}%`;
    if (features.length === 1 && name === source) return bar; // the badge and the score already label it
    const label = createElement("span", { title: name }, name);
    return createElement("div", { className: "feature" }, label, bar, createElement("span", {}, value.toFixed(2)));
  };
  const features = getContributions(reason)
    .sort(([, left], [, right]) => Math.abs(right) - Math.abs(left))
    .slice(0, MAX_FEATURES);
  const badge = createElement("span", { className: "source", title: "What proposed this hit" }, source);
  const note = strongestPick ? `strongest pick: ${strongestPick}` : "";
  const heading = createElement("div", { className: "details", title: note }, badge, note);
  return createElement("div", { className: "reason" }, heading, ...features.map(createFeature));
}
