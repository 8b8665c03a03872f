"""AXERA NPUs: inspect compiled models, run them on a board or a card, and hold them against the CPU."""
