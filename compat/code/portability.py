"""What a submission does that works here, but not under the official runner."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path

from algoray.compat.code.bundle import Bundle
from algoray.compat.code.import_resolver import ImportResolver
from algoray.compat.code.source_scan import SourceScan
from algoray.compat.code.traits import Traits
from algoray.compat.official_workloads import UNOFFICIAL_MODULE

# Attributes that only our workloads have.
_OUR_ATTRIBUTES = {"facts", "setup", "batches", "predict", "finish_batch", "warn", "evaluator"}


def obstacles(bundle: Bundle, traits: Traits) -> Iterator[str]:
    """Yield a sentence for each, taking the project's root for the official repository's."""
    if not bundle.entry.is_relative_to(bundle.root):
        yield f"{bundle.entry} must lie inside the folder from which the runner is started."
    elif any("." in part for part in bundle.entry.relative_to(bundle.root).with_suffix("").parts):
        yield f"{bundle.entry} is imported by its path, so take the dots out of that."
    if traits.pmap:
        yield "It uses pmap, but the official runner gives global arrays. Use jax.jit."
    trees = bundle.trees()
    said = {path: SourceScan(tree) for path, tree in trees.items()}
    official_path = [bundle.root]
    for path, scan in said.items():
        official_path += scan.added_folders(path, bundle.root)
    around = ImportResolver(bundle.entry, bundle.search, bundle.files)
    for path, tree in trees.items():
        file = os.path.relpath(path, bundle.root)
        for asked in dict.fromkeys(one._replace(members=()) for one in said[path].imports()):
            parts = asked.name.split(".")
            if asked.level:
                continue
            if parts[0] == "algoray":
                yield f"{file} imports {asked.name}, which the official runner does not have."
            elif parts[0] == "algorithmic_efficiency":
                yield f"{file} imports {asked.name}; that package is now called algoperf."
        for asked in said[path].imports():
            modules = [asked.name, *(f"{asked.name}.{member}" for member in asked.members)]
            if any(module.endswith(f".{UNOFFICIAL_MODULE}") for module in modules):
                yield (
                    f"{file} imports the module of BaseDeepspeechLibrispeechWorkload, which the "
                    "official runner does not have. Use LibriSpeechDeepSpeechWorkload."
                )
            found = None if asked.level else around.find(path, asked)
            if found and found not in (around.at(b, asked.name.split(".")) for b in official_path):
                way = _way(found, bundle)
                yield f"{file} imports {asked.name}, which only algoray finds. {way}"
        for name in sorted(_OUR_ATTRIBUTES & set(_workload_attributes(tree))):
            yield f"{file} uses workload.{name}, which the official workloads do not have."


def _way(found: Path, bundle: Bundle) -> str:
    if not found.is_relative_to(bundle.root):
        return "Move it into the project."
    name = ".".join(found.relative_to(bundle.root).with_suffix("").parts)
    return f"Import it relatively, or as {name}."


def _workload_attributes(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "workload":
            yield node.attr
