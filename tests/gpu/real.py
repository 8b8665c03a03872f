"""A real GPU, with as much of the pretended one's record as it can give."""

from tests import needs
from workbench.formats.memory import TorchArray


class Card:
    """It counts the bytes that a scan reads on the host. Waits and memory are left to the pretended GPU."""

    def __init__(self, monkeypatch):
        needs.cuda()
        self.to_host, read = 0, TorchArray.read

        def counted(array, box):
            values = read(array, box)
            self.to_host += values.nbytes * array.tensor.is_cuda
            return values

        monkeypatch.setattr(TorchArray, "read", counted)

    def reset(self):
        self.to_host = 0

    def assert_cost(self, to_host, waits=None):
        assert self.to_host < to_host
