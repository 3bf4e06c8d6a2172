"use strict";

const [search, statusFilter, matchCount] = ["search", "status", "match-count"].map((id) => document.getElementById(id));
const table = document.querySelector("#subjects table");
const headings = [...table.tHead.rows[0].cells];
const subjects = [...table.tBodies];
const collator = new Intl.Collator("en", { numeric: true });

function filterSubjects() {
  const query = search.value.trim().toLowerCase().replaceAll("_", " ");
  for (const subject of subjects) {
    const names = [...subject.querySelectorAll("th, mark")].map((name) => name.textContent.toLowerCase().replaceAll("_", " "));
    const hasStatus = subject.dataset.statuses.split(" ").some((status) => statusFilter.value.includes(status));
    subject.hidden = !names.some((name) => name.includes(query)) || (statusFilter.value !== "" && !hasStatus);
  }
  matchCount.value = `${subjects.filter((subject) => !subject.hidden).length} of ${subjects.length} shown`;
}

/** A subject's values in a column. Only its first row has the cells that span all rows. */
function listValues(subject, column) {
  const cells = [...subject.rows].map(({ cells }, row) => cells[row ? column - headings.length + cells.length : column]);
  return cells.map((cell) => cell?.dataset.value).filter((value) => value !== undefined);
}

/** Subjects without a value come last in either direction. */
function sortSubjects(column) {
  const sign = headings[column].ariaSort === "ascending" ? -1 : 1;
  for (const heading of headings) heading.ariaSort = null;
  headings[column].ariaSort = sign > 0 ? "ascending" : "descending";
  const compareValues = (first, second) => sign * (column ? first - second : collator.compare(first, second));
  const keys = new Map(subjects.map((subject) => [subject, listValues(subject, column).sort(compareValues)[0]]));
  const sorted = subjects.filter((subject) => keys.get(subject) !== undefined);
  sorted.sort((first, second) => compareValues(keys.get(first), keys.get(second)));
  table.append(...sorted, ...subjects.filter((subject) => keys.get(subject) === undefined));
}

/** As plain text. Unlike `navigator.clipboard`, this also works on a page that is served without TLS. */
function copyMethods() {
  const text = [...document.querySelectorAll("#methods-text p")].map((paragraph) => paragraph.textContent).join("\n\n");
  const setClipboard = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", setClipboard, { once: true });
  document.getElementById("copy-status").value = document.execCommand("copy") ? "Copied" : "Not copied: select the text";
}

search.addEventListener("input", filterSubjects);
statusFilter.addEventListener("input", filterSubjects);
headings.forEach((heading, column) => heading.addEventListener("click", () => sortSubjects(column)));
document.getElementById("copy").addEventListener("click", copyMethods);

// The target of a link to a subject must not be hidden.
for (const link of document.querySelectorAll(".issues a")) {
  link.addEventListener("click", () => {
    search.value = statusFilter.value = "";
    filterSubjects();
  });
}
