"""Turns a Report into text, tables, pages and files. Needs no torch."""
