"""Writes api.md from the library's signatures and docstrings."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bnp_jax as bnp
from bnp_jax.data import Data
from bnp_jax.families.scaling import GaussianFamily
from bnp_jax.models import DependentModel
from bnp_jax.results.diagnosis import Diagnosis

PAGE_PATH = Path(__file__).with_suffix(".md")
INTRODUCTION = """# API reference

`make docs` builds this page from the docstrings. Names are as after `import bnp_jax as bnp`, except a few
classes that describe what others share or return. Shapes count N items, G groups, K slots, V words,
C channels, T times and R regions.
"""
MODULES = [bnp, bnp.families, bnp.infer, bnp.blocks, bnp.distributions, bnp.recipes]
SECTIONS = {
    "Fitting": [bnp.sample, bnp.svi, bnp.load, bnp.resume],
    "Containers": [Data, bnp.Corpus, bnp.Groups, bnp.Sequences],
    "Models": [bnp.HDP, bnp.HDPHMM, DependentModel, bnp.MNRM, bnp.TNRM, bnp.Smooth],
    "Results": [bnp.Fit, bnp.SequenceFit, bnp.DependentFit, Diagnosis],
}
# Every public name, as a user writes it.
PUBLIC_NAMES = {
    getattr(module, name): f"{module.__name__.replace('bnp_jax', 'bnp')}.{name}"
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
# Only samplers call these classes' methods, so the page omits them.
_CONFIG_CLASSES = bnp.models.Model, bnp.families.Family, bnp.Smooth
_EXTENSIBLE_CLASSES = bnp.families.Family, bnp.families.Custom
_HIDDEN_CONSTRUCTORS = bnp.Corpus, bnp.Fit, Diagnosis


def format_signature(function: Any) -> str:
    """Format the signature of `function` without annotations, whose text depends on the Python version."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "fit", "cls")
    ]
    return re.sub(r"=\w+\(.*\)(?=[,)])", "=...", str(inspect.Signature(parameters)))


def format_docstring(obj: Any) -> str:
    """Format the docstring of `obj` as Markdown, with any "Args:" or "Attributes:" section as a list."""

    def format_section(match: re.Match[str]) -> str:
        body = re.sub(r"\n {8}", " ", match[2])
        if match[1] == "Returns":
            return f"Returns: {' '.join(body.split())}\n"
        return re.sub(r"(?m)^ {4}(.+?): ", r"- `\1`: ", body)

    if not obj.__doc__ or obj.__doc__.startswith(f"{obj.__name__}("):
        raise ValueError(f"{obj.__qualname__} has no docstring")
    text = inspect.cleandoc(obj.__doc__) + "\n"
    return re.sub(r"(?m)^(Args|Attributes|Returns):\n((?: {4}.*\n)+)", format_section, text).strip()


def list_members(cls: type, documented: list[Any]) -> Iterator[tuple[str, str]]:
    """Yield the signature and docstring of each member of `cls` not inherited from a `documented` class."""
    if (issubclass(cls, _CONFIG_CLASSES) and cls not in _EXTENSIBLE_CLASSES) or cls in vars(
        bnp.infer
    ).values():
        return
    documented_bases = {base for parent in cls.__mro__[1:] if parent in documented for base in parent.__mro__}
    own_bases = [
        base for base in cls.__mro__ if base not in documented_bases and base.__module__.startswith("bnp_jax")
    ]
    for name in sorted({name for base in own_bases for name in vars(base)} - {"replace"}):
        definitions = [_unwrap_function(vars(base)[name]) for base in own_bases if name in vars(base)]
        # An override without a docstring inherits its parent's.
        definition = next(
            (function for function in definitions if inspect.isfunction(function) and function.__doc__), None
        )
        if definition and not name.startswith("_"):
            method = getattr(cls, name)
            yield name + (format_signature(method) if callable(method) else ""), format_docstring(definition)


def _unwrap_function(member: Any) -> Any:
    """Return the function that a property, cached property or class method wraps."""
    return next(
        (getattr(member, name) for name in ("fget", "func", "__func__") if hasattr(member, name)), member
    )


def format_entry(obj: Any, documented: list[Any]) -> Iterator[str]:
    name, is_class = PUBLIC_NAMES.get(obj, obj.__name__), inspect.isclass(obj)
    yield f"### {name}"
    if not is_class or (
        obj in PUBLIC_NAMES and not inspect.isabstract(obj) and not issubclass(obj, _HIDDEN_CONSTRUCTORS)
    ):
        yield f"```text\n{name}{format_signature(obj.__init__ if is_class else obj)}\n```"
    yield format_docstring(obj)
    if is_class:
        if inspect.isfunction(obj.__init__) and obj.__init__.__doc__:
            yield format_docstring(obj.__init__)
        for call, text in list_members(obj, documented):
            yield f"- **`{call}`** " + re.sub(r"\n(?=.)", "\n  ", text)


def build_page() -> str:
    sections = SECTIONS | {
        module.__name__.split(".")[1].title(): [getattr(module, name) for name in module.__all__]
        for module in MODULES[1:]
    }
    sections["Families"].append(GaussianFamily)
    documented = [obj for objects in sections.values() for obj in objects]
    if missing := PUBLIC_NAMES.keys() - documented:
        raise ValueError(f"no section lists {missing}")
    parts = [INTRODUCTION + "\n" + " · ".join(f"[{title}](#{title.lower()})" for title in sections)]
    for title, objects in sections.items():
        parts += [f"## {title}", *(part for obj in objects for part in format_entry(obj, documented))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(build_page(), encoding="utf-8")
