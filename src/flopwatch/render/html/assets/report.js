// Starts the report's views and ties them together.

function startReport() {
  const chartSection = document.getElementById("breakdown");
  const icicle = chartSection && new Icicle(chartSection);
  const table = new ModuleTable(document.getElementById("modules"));
  const mergeBoxes = document.querySelectorAll("input.merge");

  function merge(isMerged) {
    const tree = isMerged ? MERGED_TREE : FULL_TREE;
    for (const box of mergeBoxes) box.checked = isMerged;
    icicle?.show(tree);
    table.show(tree);
  }
  for (const box of mergeBoxes) box.addEventListener("change", () => merge(box.checked));

  for (const link of document.querySelectorAll("[data-module]")) {
    link.addEventListener("click", () => {
      const find = (tree) => tree.find((node) => node.path === link.dataset.module);
      if (!find(table.tree)) merge(false);
      table.reveal(find(table.tree));
    });
  }

  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === table.search || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    table.search.focus();
  });
}

startReport();
