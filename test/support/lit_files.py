"""The lit tests as data."""

from pathlib import Path

from fusermlir.opt.source import Chunk, read_source

LIT = Path(__file__).parents[1] / "lit"


def chunks(pattern: str) -> list[Chunk]:
    files = sorted(path for path in LIT.glob(pattern) if "Output" not in path.parts)
    return [
        part for path in files for part in read_source(str(path)).split() if not part.is_blank()
    ]
