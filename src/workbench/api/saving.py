"""Casting and saving a `Store`."""

from workbench.api.base import StoreBase


class Saving(StoreBase):
    pass
