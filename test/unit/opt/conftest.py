import pytest
from support.fuser_opt import ROW_SUM


@pytest.fixture
def save(tmp_path):
    def write(text=ROW_SUM, name="in.mlir"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write
