"""Functions from tensors to DataFrames."""
