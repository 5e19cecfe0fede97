import pytest

from tests.sandbox.cell_table import CellTable


class TestLocal(CellTable):
    @pytest.fixture
    def sandbox(self, start):
        return start
