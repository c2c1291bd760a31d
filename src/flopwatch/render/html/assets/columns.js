// A table that is too wide shows its first column and as many others as fit whole. A menu leads to the rest.

class ColumnChooser {
  // The menu is not in the document until the caller puts it there.
  constructor(table) {
    this.table = table;
    this.wanted = null;
    this.absent = [];
    this.menu = element("select", { class: "columns", "aria-label": "Columns to show", autocomplete: "off", hidden: "" });
    this.menu.addEventListener("change", () => {
      this.wanted = this.groups[this.menu.selectedIndex][0];
      this.fit();
    });
    onWidthChange(table.parentNode, () => this.fit());
  }

  fit() {
    const headers = [...this.table.tHead.rows[0].cells];
    this.hide(this.absent);
    const widths = headers.map((header) => header.getBoundingClientRect().width);
    const room = this.table.parentNode.getBoundingClientRect().width - widths[0];
    // Where there is a time, the rows are ranked by it.
    const turn = (column) => (headers[column].matches(".optional") ? 2 : /^(% )?time$/i.test(headers[column].textContent) ? 0 : 1);
    const columns = [...widths.keys()].filter((column) => column && widths[column]);

    this.groups = [];
    let left = -Infinity;
    for (const column of columns.sort((one, other) => turn(one) - turn(other))) {
      if (widths[column] > left + 0.5) {
        this.groups.push([]);
        left = room;
      }
      this.groups.at(-1).push(column);
      left -= widths[column];
    }
    this.menu.hidden = this.groups.length < 2;
    if (this.menu.hidden) return;

    const chosen = Math.max(this.groups.findIndex((group) => group.includes(this.wanted)), 0);
    const names = (group) => group.toSorted((one, other) => one - other).map((column) => headers[column].textContent);
    const label = (group, index) => `Columns ${index + 1}/${this.groups.length}: ${names(group).join(", ")}`;
    this.menu.replaceChildren(...this.groups.map((group, index) => element("option", {}, label(group, index))));
    this.menu.selectedIndex = chosen;
    this.hide([...this.absent, ...columns.filter((column) => !this.groups[chosen].includes(column))]);
  }

  hide(columns) {
    for (const row of this.table.rows) {
      for (const cell of row.cells) cell.hidden = columns.includes(cell.cellIndex);
    }
  }
}

for (const table of document.querySelectorAll(".scroll > table:not([role=treegrid])")) {
  const chooser = new ColumnChooser(table);
  table.before(chooser.menu);
  chooser.fit();
}
