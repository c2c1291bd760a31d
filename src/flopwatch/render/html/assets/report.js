// Starts the report's views and ties them together.

function startReport() {
  const chartSection = document.getElementById("breakdown");
  const icicle = chartSection && new Icicle(chartSection);
  const table = new ModuleTable(document.getElementById("modules"), () => links.note());
  const links = new Links(table);
  onEscape(table.section, () => table.selection, () => table.banner.querySelector("a").click());
  const mergeBoxes = document.querySelectorAll("input.merge");

  function merge(isMerged) {
    const tree = isMerged ? MERGED_TREE : FULL_TREE;
    for (const box of mergeBoxes) box.checked = isMerged;
    icicle?.show(tree);
    table.show(tree);
  }
  for (const box of mergeBoxes) box.addEventListener("change", () => merge(box.checked));

  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === table.search || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    table.search.focus();
  });
}

startReport();
