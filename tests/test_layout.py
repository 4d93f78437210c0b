"""Import layering of the library, and consistency of the documentation."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from docs import api

ROOT = Path(__file__).parents[1]
LAYERS = [
    "results",
    "io",
    "infer",
    "assignments",
    "layers",
    "measures",
    "models",
    "blocks",
    "families",
    "distributions",
    "data",
    "core",
]


@pytest.fixture(scope="module")
def imports():
    """The library modules that each library module imports, including under `TYPE_CHECKING`."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "bnp_jax").rglob("*.py")
    }

    def list_imports(path):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            if isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in paths else node.module for name in names)

    return {module: set(list_imports(path)) & paths.keys() for module, path in paths.items()}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below(layer, imports):
    allowed = tuple(f"bnp_jax.{name}" for name in LAYERS[LAYERS.index(layer) :])
    modules = [module for module in imports if module.startswith(f"bnp_jax.{layer}")]
    assert modules
    for module in modules:
        assert all(name.startswith(allowed) for name in imports[module]), module


def test_there_is_no_import_cycle(imports):
    assert list(graphlib.TopologicalSorter(imports).static_order())[-1] == "bnp_jax"


def test_the_api_reference_is_up_to_date():
    assert api.PAGE_PATH.read_text(encoding="utf-8") == api.build_page(), "run make docs"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.stem
)
def test_documentation_links_resolve(page):
    for name, section in re.findall(
        r"\]\(([\w./-]*)#?([\w-]*)\)", re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text())
    ):
        target = page.parent / name if name else page
        assert target.exists(), name
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert section in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
