"""The hash by which version 0.1 knew a submission, so that its trials still resume."""

import os
from dataclasses import replace
from pathlib import Path

from algoray.compat.bundle import NOT_DATA, Bundle, parse
from algoray.compat.mentions import Mentions
from algoray.compat.siblings import Siblings


def released_sha256(bundle: Bundle) -> str:
    """It covered what import statements reach without the path, and named files beside those."""
    around, files = Siblings(bundle.entry, ()), bundle.files
    code: dict[Path, bytes] = {}
    data: dict[Path, bytes] = {}
    waiting = [bundle.entry]
    for path in waiting:
        if path in code:
            continue
        code[path] = files[path] if path in files else path.read_bytes()
        mentions = Mentions(parse(path, code[path]), path)
        for asked in mentions.statements():
            if home := around.find(path, asked):
                members = asked.members if home.is_dir() else ()
                for found in filter(None, [home, *(around.at(home, [m]) for m in members)]):
                    packages = [p for p in found.parents if around.folder in p.parents]
                    waiting += filter(None, map(around.source_of, [found, *packages]))
        for name in mentions.names():
            named = path.parent / name.lstrip("/")
            skipped = named.suffix in (".py", ".log", ".jsonl") or named.name in NOT_DATA
            if "." in name[1:] and ".." not in name and not skipped and os.path.isfile(named):  # noqa: PTH113
                data[named] = named.read_bytes()
    return replace(bundle, code=code, data=data).sha256
