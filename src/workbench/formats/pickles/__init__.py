"""Pickles as inert data. Nothing is imported, called or hashed: a call is only recorded.

Python's own unpickler is not safe even behind an allow-list. One memo index can make it fill all memory, and a
nested tuple used as a key can hang or crash it.
"""
