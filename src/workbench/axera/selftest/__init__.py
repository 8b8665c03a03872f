"""`workbench axera selftest`: holding a real device against what has only been read about it."""
