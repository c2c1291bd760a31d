"""Results as plain data: costs, rows, reports, their differences and the saved format. Needs no torch."""
