// The filter form, and its conversion to the `where` of a request.
import { createChip, createElement, getElement } from "./views.js";

const EQUALITY = { eq: "is", not_in: "is not" };
const OPERATORS_BY_KIND = {
  category: EQUALITY,
  text: EQUALITY,
  tags: { all: "has", not_in: "does not have" },
  number: { lte: "at most", gte: "at least", ...EQUALITY },
  date: { gte: "from", lte: "until" },
};
const LIST_OPERATORS = ["all", "not_in"];

export class Filters {
  #kinds = new Map(); // by column name
  #conditions = [];
  #hits = [];
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    getElement("filter-column").onchange = () => this.#renderOperators();
    getElement("filter-form").onsubmit = (event) => {
      event.preventDefault();
      this.#addCondition(...["column", "operator", "value"].map((name) => getElement(`filter-${name}`).value));
      getElement("filter-value").value = "";
    };
  }

  /** Removes all conditions, and offers those of `columns`, a list of [name, kind]. */
  reset(columns) {
    this.#kinds = new Map(columns);
    this.#conditions = this.#hits = [];
    getElement("filter-form").hidden = !columns.length;
    getElement("filter-column").replaceChildren(...columns.map(([name]) => new Option(name, name)));
    this.#renderOperators();
    this.#renderChips();
  }

  /** Suggests the values that `hits` have in the selected column. */
  suggestValues(hits = this.#hits) {
    this.#hits = hits;
    const column = getElement("filter-column").value;
    const values = new Set(hits.flatMap((hit) => hit.columns?.[column] ?? []));
    getElement("filter-values").replaceChildren(...[...values].map((value) => createElement("option", { value })));
  }

  buildWhere() {
    const where = Object.create(null); // a column may be named __proto__
    for (const { column, operator, value } of this.#conditions) {
      const operands = (where[column] ??= {});
      operands[operator] = LIST_OPERATORS.includes(operator) ? [...(operands[operator] ?? []), value] : value;
    }
    return where;
  }

  #addCondition(column, operator, value) {
    const isReplaced = (other) =>
      other.column === column &&
      other.operator === operator &&
      (other.value === value || !LIST_OPERATORS.includes(operator));
    this.#setConditions([...this.#conditions.filter((other) => !isReplaced(other)), { column, operator, value }]);
  }

  #setConditions(conditions) {
    this.#conditions = conditions;
    this.#renderChips();
    this.#onChange();
  }

  #getOperators(column) {
    return OPERATORS_BY_KIND[this.#kinds.get(column)] ?? {};
  }

  #renderOperators() {
    const operators = Object.entries(this.#getOperators(getElement("filter-column").value));
    getElement("filter-operator").replaceChildren(...operators.map(([name, label]) => new Option(label, name)));
    this.suggestValues();
  }

  #renderChips() {
    const chips = this.#conditions.map((condition) => {
      const { column, operator, value } = condition;
      const removeCondition = () => this.#setConditions(this.#conditions.filter((other) => other !== condition));
      return createChip(`${column} ${this.#getOperators(column)[operator]} ${value}`, removeCondition);
    });
    getElement("filters").replaceChildren(...chips);
  }
}
