import pytest
from support.fuser_opt import ROW_SUM

from fusermlir.dialects.plugins import plugins


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Installs `support.plugin`."""
    (info := tmp_path / "mine-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[xdsl.universe]\nmine = support.plugin:UNIVERSE\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugins.cache_clear()
    yield
    plugins.cache_clear()


@pytest.fixture
def save(tmp_path):
    def write(text=ROW_SUM, name="in.mlir"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write
