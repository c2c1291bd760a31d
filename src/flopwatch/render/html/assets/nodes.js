// The module trees of modules.py, as linked nodes. Every figure arrives as text, since JavaScript's numbers end at 2^53.

const COLUMNS = DATA.columns;

function linked(entries) {
  const nodes = [];
  for (const [parentIndex, kind, path, name, detail, cells] of entries) {
    const parent = nodes[parentIndex] ?? null;
    const node = { parent, kind, path: path ?? parent.path, name, detail, cells, children: [] };
    node.depth = parent ? parent.depth + 1 : 0;
    parent?.children.push(node);
    nodes.push(node);
  }
  return nodes;
}

// `size` is for sorting and widths only, and is null where there is no figure.
function cellOf(node, column) {
  const [size, text, share, exact] = COLUMNS[column].cells[node.cells[column]];
  return { size, text, share, exact };
}

function sizeOf(node, column) {
  return COLUMNS[column].cells[node.cells[column]][0];
}

function fullName(node) {
  return node.kind === "operator" ? `${node.path} ${node.name}`.trim() : node.path || node.name;
}

function lineage(node) {
  const line = [];
  for (let each = node; each; each = each.parent) line.push(each);
  return line.reverse();
}

const FULL_TREE = linked(DATA.tree);
const MERGED_TREE = DATA.mergedTree ? linked(DATA.mergedTree) : FULL_TREE;

DATA.twins.forEach((twin, index) => {
  FULL_TREE[index].merged = MERGED_TREE[twin];
  (MERGED_TREE[twin].members ??= []).push(FULL_TREE[index]);
});

// The node of `tree` that stands for this one. Of merged blocks it is the first.
function counterpart(node, tree) {
  return (tree === MERGED_TREE ? node.merged : node.members?.[0]) ?? node;
}
