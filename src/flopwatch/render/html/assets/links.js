// Links into the module table, and the browser's history. "#show=KEY" opens a selection and "#find=WORDS" a search,
// and "&column=LABEL" points out a figure. Each entry of the history keeps the table's state, so Back brings it back.

class Links {
  constructor(table) {
    this.table = table;
    addEventListener("click", (event) => this.onClick(event));
    addEventListener("popstate", () => this.arrive(history.state?.left));
    this.arrive();
  }

  // `left` says where the reader was when they took a link. Without a state, the address is a new one.
  arrive(left) {
    if (!history.state?.table) return this.follow();
    this.table.enter(history.state.table);
    if (!left) return location.hash.includes("=") && this.table.reveal();
    document.links[left.link]?.focus({ preventScroll: true });
    scrollTo(0, left.scroll);
  }

  follow() {
    const fields = new URLSearchParams(location.hash.slice(1));
    if (fields.has("show") || fields.has("find")) {
      this.table.enter({ find: fields.get("find") ?? "", show: fields.get("show"), column: fields.get("column") });
      this.table.reveal();
    } else document.getElementById(location.hash.slice(1))?.scrollIntoView();
    history.replaceState({ table: this.table.state }, "");
  }

  onClick(event) {
    const link = event.target.closest("a[href^='#']");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    const left = { scroll: scrollY, link: [...document.links].indexOf(link) };
    history.replaceState({ table: this.table.state, left }, "");
    // The browser goes to a section by itself.
    if (!link.hash.includes("=")) return;
    event.preventDefault();
    history.pushState(null, "", addressOf(link.hash));
    this.follow();
  }

  // The reader has searched or sorted. That is no step in the history, but the address can be passed on.
  note() {
    const { find, show } = this.table.state;
    const hash = show !== null ? location.hash : find ? `#${new URLSearchParams({ find })}` : "#modules";
    history.replaceState({ table: this.table.state }, "", addressOf(hash));
  }
}

function addressOf(hash) {
  return location.href.split("#")[0] + hash;
}
