// Conveniences only: the page reads the same without them.
"use strict";

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function sortKey(cell) {
  const text = (cell?.dataset.sort ?? cell?.textContent ?? "").trim();
  if (/^(nan|inf|∞|fault|crash)/i.test(text)) return Infinity; // worse than any figure
  const number = Number(text.replace(/[,%<>]/g, "").replaceAll("−", "-"));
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

const FACETS = ["path", "dtype", "params", "verdict", "grade"];
const MARKED = "[data-dtype]";

function valuesOf(element, facet) {
  const value = element.dataset[facet];
  return value === undefined ? [] : facet === "grade" ? value.split(" ") : [value];
}

// Returns a function that lifts whichever filters hide an element.
function addFilters(place) {
  const marked = [...document.querySelectorAll(MARKED)];
  const asked = new URLSearchParams(location.search);
  const status = make("span", { className: "note", role: "status" });
  const menus = FACETS.flatMap((facet) => {
    const values = new Set(marked.flatMap((element) => valuesOf(element, facet)));
    if (values.size < 2 && !asked.get(facet)) return [];
    const options = ["", ...new Set([...values, asked.get(facet)].filter(Boolean))];
    const menu = make("select", { name: facet, ariaLabel: facet, onchange: apply });
    menu.append(...options.map((value) => make("option", { value }, value || `any ${facet}`)));
    menu.value = asked.get(facet) ?? "";
    return [menu];
  });
  const excludes = (menu, element) =>
    menu.value && menu.name in element.dataset && !valuesOf(element, menu.name).includes(menu.value);

  function apply() {
    for (const element of marked) element.hidden = menus.some((menu) => excludes(menu, element));
    for (const group of document.querySelectorAll(".group")) {
      group.hidden = !group.querySelector(`${MARKED}:not([hidden])`) && !!group.querySelector(MARKED);
    }
    status.textContent = marked.every((element) => element.hidden) ? "Nothing matches." : "";
    const url = new URL(location);
    for (const menu of menus) {
      menu.classList.toggle("set", !!menu.value);
      if (menu.value) url.searchParams.set(menu.name, menu.value);
      else url.searchParams.delete(menu.name);
    }
    if (url.href !== location.href) history.replaceState(null, "", url);
  }

  if (!menus.length) return () => {};
  place.prepend(make("div", { className: "tools filters" }, ...menus, status));
  apply();
  return (target) => {
    const owner = target.closest(MARKED);
    for (const menu of menus) if (owner && excludes(menu, owner)) menu.value = "";
    apply();
  };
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

function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (!target) return;
  const wasHidden = target.closest("[hidden]");
  unfilter?.(target);
  for (let fold = target.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  if (wasHidden) target.scrollIntoView();
}

const [unfilter] = [...document.querySelectorAll("[data-filtered]")].map(addFilters);
document.querySelectorAll("table.sortable").forEach(makeSortable);
document.querySelectorAll("table.filterable").forEach(makeFilterable);
document.querySelectorAll("pre.script").forEach(addScriptTools);
addEventListener("click", (event) => reveal(event.target.closest("a")?.hash ?? ""));
addEventListener("hashchange", () => reveal(location.hash));
reveal(location.hash);
