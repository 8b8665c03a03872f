"""One module a format, and the code that turns a path or URL into a checkpoint."""
