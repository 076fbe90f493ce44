"""For tests of saved files."""

import json
import zipfile

import pytest

from fusermlir.backend_nvptx import nvrtc
from fusermlir.runtime.specialise import compilation


def forbid_compiling(monkeypatch):
    for owner, name in ((compilation, "run_passes"), (compilation, "build"), (nvrtc, "_load")):
        monkeypatch.setattr(owner, name, lambda *_, name=name, **__: pytest.fail(f"{name} ran"))


def rewritten(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for each, data in (members | {name: change(members[name])}).items():
            archive.writestr(each, data)
    return path


def with_manifest(path, **fields):
    return rewritten(path, "fusermlir.json", lambda text: json.dumps(json.loads(text) | fields))
