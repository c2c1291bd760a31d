// What every page has: its data, a way to build elements, Escape, and the theme switch.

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

// Escape zooms out wherever the focus is: in the view that holds it, or else in the one nearest the screen's middle.
const ZOOMING_VIEWS = [];

function onEscape(section, isZoomed, zoomOut) {
  ZOOMING_VIEWS.push({ section, isZoomed, zoomOut });
}

addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || (event.target.type === "search" && event.target.value)) return;
  const distance = ({ section }) => {
    const { top, bottom } = section.getBoundingClientRect();
    const isInUse = section.contains(document.activeElement) && bottom > 0 && top < innerHeight;
    return isInUse ? -1 : Math.max(top - innerHeight / 2, innerHeight / 2 - bottom, 0);
  };
  const zoomed = ZOOMING_VIEWS.filter((view) => view.isZoomed());
  zoomed.sort((one, other) => distance(one) - distance(other))[0]?.zoomOut();
});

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
  toggle.addEventListener("click", () => {
    root.dataset.theme = isDark() ? "light" : "dark";
    // shell.html reads it back. To switch to the system's theme is to follow the system again.
    try {
      if (isDark() === SYSTEM_IS_DARK.matches) localStorage.removeItem("flopwatch-theme");
      else localStorage.setItem("flopwatch-theme", root.dataset.theme);
    } catch {}
  });
  onThemeChange(label);
  label();
}

setUpTheme();
