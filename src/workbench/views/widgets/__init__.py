"""Interactive views. Importing a module here imports ipywidgets, so import it on first use."""
