"""The objects that users hold: thin joins of the layers below."""
