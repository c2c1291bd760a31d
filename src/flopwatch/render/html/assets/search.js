// Finds the nodes of a module tree by the words of a search.

// The numbers of merged layers, as `merged_path` prints them: "0-2,4" or "0,2,...,30".
const RANGE = /(\d+(?:(?:-|,\.\.\.,|,)\d+)+)/;
// What the page prints around names, and so comes along when one is copied.
const DECORATION = /^(?:[·›~]|×[\d,]+)$/;

// Null without words. Merged blocks stay merged, unless the words pick only some of them: then `tree` is the full one.
function search(query, tree) {
  const words = query.toLowerCase().split(/\s+/).map((word) => word.replace(/^\.\.\./, ""));
  const kept = words.filter((word) => word && !DECORATION.test(word));
  if (!kept.length) return null;

  const asPrinted = () => matching(tree, kept, false);
  let matches = tree !== FULL_TREE && kept.some((word) => RANGE.test(word)) ? asPrinted() : [];
  if (!matches.length) {
    const each = new Set(matching(FULL_TREE, kept, true));
    const merged = [...new Set([...each].map((node) => counterpart(node, MERGED_TREE)))];
    if (tree === FULL_TREE) matches = [...each];
    else if (!each.size) matches = asPrinted();
    else if (merged.every((node) => node.members.every((member) => each.has(member)))) matches = merged;
    else [matches, tree] = [[...each], FULL_TREE];
  }
  const ancestors = new Set();
  for (const node of matches) {
    for (let each = node.parent; each && !ancestors.has(each); each = each.parent) ancestors.add(each);
  }
  return { tree, matches: new Set(matches), ancestors };
}

// The outermost nodes whose path, type, operator and shapes hold every word.
function matching(nodes, words, readsRanges) {
  const tests = words.map((word) => {
    const finders = word.split("*").map((piece) => finder(piece, readsRanges));
    // Nearly every module has overhead, which a search for "head" should not find.
    const meansOverhead = "(overhead)".startsWith(word) || "overhead".startsWith(word);
    return (node) => (meansOverhead && node.name === "(overhead)") || holdsInOrder(searchText(node), finders);
  });
  const holdsAll = (node) => tests.every((test) => test(node));
  const [matches, inside] = [[], new Set()];
  for (const node of nodes.slice(1)) {
    if (inside.has(node.parent)) inside.add(node);
    else if (holdsAll(node)) {
      matches.push(node);
      inside.add(node);
    }
  }
  // The root stands for everything, so a match there would hide all others.
  return matches.length ? matches : nodes.slice(0, 1).filter(holdsAll);
}

function searchText(node) {
  const root = node.path === "" || node.path === "(own)" ? "(root) " : "";
  const phase = node.kind === "operator" ? DATA.onlyPhase : "";
  return (node.searchText ??= `${root}${fullName(node)} ${phase} ${node.detail}`.toLowerCase().replace("(overhead)", ""));
}

function holdsInOrder(text, finders) {
  let from = 0;
  return finders.every((find) => (from = find(text, from)) >= 0);
}

// Gives a function that says where `piece` next ends in a text, or -1. With `readsRanges`, a range also stands for
// each of its numbers.
function finder(piece, readsRanges) {
  const escaped = (text) => text.replace(/[$(-+.?[-^{-}]/g, "\\$&");
  // "layers.1" is neither "layers.12" nor "layers.1-3".
  const end = /\.\d[\d,.-]*$/.test(piece) && /\d$/.test(piece) ? "(?![,-]?\\d)" : "";
  const literal = new RegExp(escaped(piece) + end);
  const parts = piece.split(RANGE);
  const ranges = parts
    .filter((_, index) => index % 2)
    .map((part) => part.replace(",...,", "-").split(",").map((range) => range.split("-").map(Number)));
  const pattern = new RegExp(parts.map((part, index) => (index % 2 ? "(?<!\\d)(\\d+)" : escaped(part))).join(""), "g");
  const isWithin = (number, index) => ranges[index].some((ends) => ends[0] <= number && number <= ends.at(-1));
  return (text, from) => {
    const rest = text.slice(from);
    let match = literal.exec(rest);
    if (!match && readsRanges && ranges.length) {
      match = [...rest.matchAll(pattern)].find((each) => each.slice(1).map(Number).every(isWithin));
    }
    return match ? from + match.index + match[0].length : -1;
  };
}
