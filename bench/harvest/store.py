"""The file of harvested regions."""

import json
import lzma
from dataclasses import asdict, dataclass
from pathlib import Path

STORE = Path(__file__).with_name("regions.json.xz")


@dataclass
class Harvested:
    name: str  # the first model that has it, f or b for the pass, and a number
    text: str
    read_bytes: int
    written_bytes: int
    models: list[str]


def load(path: Path = STORE) -> list[Harvested]:
    return [Harvested(**fields) for fields in json.loads(lzma.decompress(path.read_bytes()))]


def save(regions: list[Harvested], path: Path) -> None:
    path.write_bytes(lzma.compress(json.dumps([asdict(region) for region in regions]).encode()))
