"""Static HTML, matplotlib plots and widgets."""
