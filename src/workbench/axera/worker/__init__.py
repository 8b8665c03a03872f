"""The program that runs beside the NPU, and the generation loop that it shares with the CPU reference.

Its source is sent over the link and run from memory. So these modules keep to Python 3.10, NumPy, ml_dtypes and
axengine, import one another relatively, and import nothing else from this project.
"""
