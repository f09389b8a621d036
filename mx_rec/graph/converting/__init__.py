"""Turns the big embedding variables of a finished graph into tables. See docs/convert.md."""
