// Conveniences only: the page reads the same without them.
"use strict";

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function sortKey(cell) {
  const text = (cell?.dataset.sort ?? cell?.textContent ?? "").trim();
  if (/^(nan|inf|∞|fault|failed|crash)/i.test(text)) return Infinity; // worse than any figure
  const number = Number(text.replace(/[,%<>]/g, ""));
  return text === "" || Number.isNaN(number) ? text : number;
}

function compareKeys(a, b) {
  if (typeof a !== typeof b) return typeof a === "number" ? 1 : -1;
  return typeof a === "number" ? (a > b) - (a < b) : a.localeCompare(b, "en", { numeric: true });
}

function makeSortable(table) {
  const headers = [...table.tHead.rows[table.tHead.rows.length - 1].cells];
  headers.forEach((header, column) => {
    if (!header.textContent.trim()) return;
    const onclick = () => {
      const sign = header.ariaSort === "descending" ? 1 : -1;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.ariaSort = sign > 0 ? "ascending" : "descending";
      for (const body of table.tBodies) {
        const keyed = [...body.querySelectorAll(":scope > tr:not(.heading)")].map((row) => [sortKey(row.cells[column]), row]);
        body.append(...keyed.sort((a, b) => sign * compareKeys(a[0], b[0])).map((pair) => pair[1]));
      }
    };
    header.append(make("button", { type: "button", onclick }, ...header.childNodes));
  });
}

function makeFilterable(table) {
  const rows = [...table.tBodies].flatMap((body) => [...body.rows]);
  if (rows.length < 2) return;
  const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());
  const count = make("span", { className: "note", role: "status" });
  const box = make("input", { type: "search", className: "filter", placeholder: "Filter rows", ariaLabel: "Filter rows" });
  box.oninput = () => {
    const words = box.value.toLowerCase().split(/\s+/);
    rows.forEach((row, i) => (row.hidden = !words.every((word) => texts[i].includes(word))));
    count.textContent = box.value ? `${rows.filter((row) => !row.hidden).length} of ${rows.length}` : "";
  };
  (table.closest(".scroll") ?? table).before(make("div", { className: "tools" }, box, count));
}

const FACETS = { path: "any path", dtype: "any dtype", params: "any parameters" };
const MARKED = "[data-dtype]";

// The address holds the filters. Returns a function that makes the page agree with it.
function addFilters(place) {
  const all = (selector, within = place) => [...within.querySelectorAll(selector)];
  const isEmptied = (part) => all(MARKED, part).every((element) => element.hidden);
  const menus = Object.entries(FACETS).map(([name, any]) => {
    const values = new Set(all(MARKED).flatMap((element) => element.dataset[name] ?? []));
    const options = [make("option", { value: "" }, any), ...[...values].map((value) => make("option", { value }, value))];
    return make("select", { name, ariaLabel: name, onchange: choose }, ...options);
  });

  function choose() {
    const chosen = menus.filter((menu) => menu.value).map((menu) => [menu.name, menu.value]);
    const url = Object.assign(new URL(location), { search: new URLSearchParams(chosen), hash: "" });
    history.replaceState(null, "", url);
    follow();
  }

  function follow() {
    for (const menu of menus) {
      const value = new URLSearchParams(location.search).get(menu.name) ?? "";
      if (![...menu.options].some((option) => option.value === value)) menu.append(make("option", { value }, value));
      Object.assign(menu, { value, className: value ? "set" : "", hidden: !value && menu.length < 3 });
    }
    const set = menus.filter((menu) => menu.value);
    for (const each of all(MARKED)) each.hidden = set.some(({ name, value }) => (each.dataset[name] ?? value) !== value);
    for (const group of all(".group")) group.hidden = isEmptied(group);
    for (const note of all(".nothing")) note.hidden = !isEmptied(note.parentElement);
    for (const summary of all("[data-unfiltered]")) summary.hidden = set.length > 0;
    for (const fold of all("[data-opened-by-filters]")) fold.open = set.length > 0;
  }

  place.prepend(make("div", { className: "tools filters" }, ...menus));
  return follow;
}

function addScriptTools(script) {
  const copy = make("button", { type: "button" }, "Copy");
  copy.onclick = async () => {
    try {
      await navigator.clipboard.writeText(script.textContent);
      copy.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(script); // no clipboard here, so leave it ready for Ctrl-C
    }
  };
  const save = make("button", { type: "button" }, "Save");
  save.onclick = () => {
    const href = URL.createObjectURL(new Blob([script.textContent], { type: "text/x-python" }));
    make("a", { href, download: script.dataset.name }).click();
  };
  script.before(make("div", { className: "tools" }, copy, script.dataset.name ? save : ""));
}

// Show what the address names. A link wins over a filter that hides its target.
function followAddress() {
  followFilters?.();
  const target = document.getElementById(location.hash.slice(1));
  if (!target) return;
  if (target.closest("[hidden]")) {
    history.replaceState(null, "", Object.assign(new URL(location), { search: "" }));
    followFilters?.();
  }
  for (let fold = target.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  target.scrollIntoView();
}

const [followFilters] = [...document.querySelectorAll("[data-filtered]")].map(addFilters);
document.querySelectorAll("table.sortable").forEach(makeSortable);
document.querySelectorAll("table.filterable").forEach(makeFilterable);
document.querySelectorAll("pre.script").forEach(addScriptTools);
addEventListener("popstate", followAddress); // which following a link within the page fires too
followAddress();
