// Operates the error report as a reader would, and replaces the page with the observations.
window.addEventListener("load", () => {
  const selectAll = (selector, root = document) => Array.from(root.querySelectorAll(selector));
  const getTexts = (selector, root) =>
    selectAll(selector, root).filter((node) => node.checkVisibility()).map((node) => node.textContent);
  const getColumn = (number) => getTexts(`#per-class tbody tr > :nth-child(${number})`);
  const getLayerIndices = (example) =>
    selectAll(".panel", example).map((panel) =>
      Array.from(panel.children).findIndex((layer) => layer.checkVisibility()));
  const observations = {
    injectedElementCount: selectAll("marquee").length,
    hasHorizontalOverflow: document.documentElement.scrollWidth > window.innerWidth,
    classNames: getColumn(1),
    tasks: {},
  };

  const modelHeader = selectAll("#per-class thead th")[2];
  modelHeader.click();
  observations.ascendingScores = getColumn(3).map(Number);
  modelHeader.click();
  observations.descendingScores = getColumn(3).map(Number);
  const menu = document.querySelector("#per-class select");
  menu.selectedIndex = menu.length - 1;
  menu.dispatchEvent(new Event("change"));
  observations.selectedMetric = menu.value;
  observations.selectedScores = getColumn(3).map(Number);
  const filter = document.querySelector("#per-class input");
  filter.value = "MARQUEE";
  filter.dispatchEvent(new Event("input"));
  observations.filteredClassNames = getColumn(1);

  for (const link of selectAll(".summaries a")) {
    link.click();
    const [task] = selectAll(".task").filter((node) => node.checkVisibility());
    observations.tasks[task.dataset.task] = {
      causeCounts: getTexts(".causes tbody td:nth-child(2)", task).map(Number),
      listedMissCount: selectAll("details tbody tr", task).length,
    };
  }

  const example = document.querySelector(".example");
  example.closest(".task").hidden = false;
  observations.imageName = example.querySelector("h4 bdi").textContent;
  observations.panels = selectAll(".panel", example).map((panel) => ({
    ...panel.getBoundingClientRect().toJSON(),
    hasImage: getComputedStyle(panel).backgroundImage.includes("data:image/jpeg"),
  }));
  example.querySelector("tr").dispatchEvent(new Event("mouseenter"));
  observations.hoveredLayers = getLayerIndices(example);
  document.body.textContent = JSON.stringify(observations);
});
