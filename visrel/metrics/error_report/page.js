"use strict";

const collator = new Intl.Collator("en", { numeric: true });

function sortRows(table) {
  const header = table.querySelector("th[aria-sort]");
  if (!header) return;
  const isNumeric = header.classList.contains("number");
  const sign = header.ariaSort === "ascending" ? 1 : -1;
  const entries = Array.from(table.tBodies[0].rows, (row) => {
    const text = row.cells[header.cellIndex].textContent;
    return { row, key: isNumeric ? Number(text.replaceAll(",", "")) : text };
  });
  const compare = isNumeric ? (first, second) => first - second : collator.compare;
  entries.sort((first, second) => sign * compare(first.key, second.key));
  table.tBodies[0].append(...entries.map((entry) => entry.row));
}

function enableSorting(table) {
  const headers = Array.from(table.tHead.rows[0].cells);
  for (const header of headers) {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    header.addEventListener("click", () => {
      const direction = header.ariaSort === "ascending" ? "descending" : "ascending";
      for (const other of headers) other.ariaSort = other === header ? direction : null;
      sortRows(table);
    });
  }
}

function filterRows(table, query) {
  for (const row of table.tBodies[0].rows) {
    const text = row.textContent.replace(/\s+/g, " ");
    row.hidden = !text.toLowerCase().includes(query.trim().toLowerCase());
  }
}

function showMetric(table, metricIndex) {
  const firstScoreColumn = 2;
  for (const row of table.tBodies[0].rows) {
    JSON.parse(row.dataset.cells)[metricIndex].forEach(([textContent, className], offset) => {
      Object.assign(row.cells[firstScoreColumn + offset], { textContent, className });
    });
  }
  sortRows(table);
}

for (const view of document.querySelectorAll(".table-view")) {
  const table = view.querySelector("table");
  enableSorting(table);
  view.querySelector("input").addEventListener("input", (event) => {
    filterRows(table, event.target.value);
  });
  view.querySelector("select")?.addEventListener("change", (event) => {
    showMetric(table, event.target.selectedIndex);
  });
}

const tabs = Array.from(document.querySelectorAll(".tabs button"));

function showTask(taskIndex) {
  tabs.forEach((tab, index) => (tab.ariaPressed = String(index === taskIndex)));
  document.querySelectorAll(".task").forEach((task, index) => (task.hidden = index !== taskIndex));
}

document.querySelectorAll(".summaries a").forEach((link, index) => {
  link.addEventListener("click", () => showTask(index));
});
tabs.forEach((tab, index) => {
  tab.addEventListener("click", () => {
    showTask(index);
    document.getElementById("errors").scrollIntoView();
  });
});
showTask(0);

for (const example of document.querySelectorAll(".example")) {
  const rows = Array.from(example.querySelectorAll("[tabindex]"));
  // Layer 0 is the overview. An example with masks has none, and starts at its first row.
  const defaultLayer = example.classList.contains("masks") ? 1 : 0;
  const showLayer = (layerIndex) => {
    rows.forEach((row, index) => row.classList.toggle("active", index + 1 === layerIndex));
    for (const panel of example.querySelectorAll(".panel")) {
      Array.from(panel.children).forEach((layer, index) => {
        layer.style.display = index === layerIndex ? "block" : "none";
      });
    }
  };
  rows.forEach((row, index) => {
    row.addEventListener("mouseenter", () => showLayer(index + 1));
    row.addEventListener("focus", () => showLayer(index + 1));
  });
  for (const type of ["mouseleave", "focusout"]) {
    example.addEventListener(type, () => showLayer(defaultLayer));
  }
  showLayer(defaultLayer);
}
