// What every page has: its data, a way to build elements, and the theme switch.

const DATA = JSON.parse(document.getElementById("data").textContent);

// Children are appended as nodes or as text, never as markup, so a user's names stay text.
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined) node.setAttribute(name, value);
  }
  node.append(...children.filter(Boolean));
  return node;
}

function element(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function button(attributes, onClick, ...children) {
  const node = element("button", { type: "button", ...attributes }, ...children);
  node.addEventListener("click", onClick);
  return node;
}

function onWidthChange(node, redraw) {
  let width = node.clientWidth;
  addEventListener("resize", () => {
    if (node.clientWidth === width) return;
    width = node.clientWidth;
    redraw();
  });
}

const SYSTEM_IS_DARK = matchMedia("(prefers-color-scheme: dark)");

function onThemeChange(redraw) {
  document.getElementById("theme").addEventListener("click", redraw);
  SYSTEM_IS_DARK.addEventListener("change", redraw);
}

function setUpTheme() {
  const root = document.documentElement;
  const toggle = document.getElementById("theme");
  const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : SYSTEM_IS_DARK.matches);
  const label = () => (toggle.textContent = isDark() ? "Light" : "Dark");
  toggle.addEventListener("click", () => (root.dataset.theme = isDark() ? "light" : "dark"));
  onThemeChange(label);
  label();
}

setUpTheme();
