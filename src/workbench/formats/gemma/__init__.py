"""gemma.cpp's models: their configs, their tensor index, and the pieces of a `.sbs` file."""
