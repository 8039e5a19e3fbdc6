"""The rules of docs/architecture.md, read from the source's imports, those inside functions too."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# From the bottom up. A part may import its own layer and those before it.
LAYERS = {
    "gpt1_kernels": [
        "runtime",
        "common",
        "ops",
        "block",
        "reference support optim decode nn",
        "__init__",
        "testing",
    ],
    "gpt1": [
        "version messages capture pickles",
        "model tokenizer io",
        "generate hf data",
        "gpt",
        "training",
        "tasks",
        "__init__",
        "cli",
        "__main__",
    ],
}
PUBLIC = {f"gpt1_kernels{name}" for name in ("", ".reference", ".support", ".optim", ".decode", ".testing")}
SOURCES = {
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path.read_text(encoding="utf-8")
    for root, package in [(ROOT, "gpt1"), (ROOT / "kernels", "gpt1_kernels")]
    for path in (root / package).rglob("*.py")
}


def imports(source):
    """Each as a dotted name: a module, or a module and a name in it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = {name: set(imports(source)) for name, source in SOURCES.items()}
OURS = {
    name: {each if each in SOURCES else each.rpartition(".")[0] for each in found} & SOURCES.keys()
    for name, found in IMPORTS.items()
}


def height(module):
    package, part, *_ = *module.split("."), "__init__"
    return list(LAYERS).index(package), [part in layer.split() for layer in LAYERS[package]].index(True)


def test_imports_go_down_the_layers():
    assert not [(name, other) for name in OURS for other in OURS[name] if height(other) > height(name)]


def test_no_import_cycle():
    order = list(graphlib.TopologicalSorter(OURS).static_order())  # a cycle raises
    assert order.index("gpt1_kernels") < order.index("gpt1")


def test_the_model_imports_only_the_kernels_public_modules():
    used = {other for name in OURS if name.split(".")[0] == "gpt1" for other in OURS[name]}
    assert {other for other in used if other.startswith("gpt1_kernels")} <= PUBLIC


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (
            r"\b(torch|triton|nn|dist)(\.\w+)*\._[a-zA-Z]|from (torch|triton)\S* import _",
            ["gpt1_kernels.runtime.private"],
        ),
        (r"torch\.cuda\.graph\(|capture_begin", ["gpt1.capture"]),
        (r"\bunittest\b", []),
    ],
    ids=["private names", "graph capture", "mocks"],
)
def test_each_has_one_place_at_most(pattern, allowed):
    assert [name for name, source in SOURCES.items() if re.search(pattern, source)] == allowed
