"""Lazy edits, name and layout mappings, and saving."""
