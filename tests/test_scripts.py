"""The benchmarks, the long checks and the examples seldom run, so a renamed function could break them unseen."""

import ast
import importlib
import inspect
import pkgutil

import pytest

from tests.support.needs import ROOT

FILES = sorted(path for folder in ("benchmarks", "scripts", "examples") for path in (ROOT / folder).rglob("*.py"))
OUR_PACKAGES = ("hvdtrain", "tests")


def imported_names(tree):
    """Returns what a file imports from hvdtrain and the tests' helpers, by the name that it has in that file."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in OUR_PACKAGES:
            module = importlib.import_module(node.module)
            for alias in node.names:
                found = getattr(module, alias.name, None)
                if found is None:
                    found = pkgutil.resolve_name(f"{node.module}.{alias.name}")
                names[alias.asname or alias.name] = found
    return names


def resolve(node, names):
    """Returns what `name` or `module.name` stands for, or None if it is not one of the imported names."""
    if isinstance(node, ast.Name):
        return names.get(node.id)
    if isinstance(node, ast.Attribute):
        owner = resolve(node.value, names)
        if inspect.ismodule(owner):
            return getattr(owner, node.attr)
    return None


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_what_a_script_imports_from_us_exists_and_takes_those_arguments(path):
    tree = ast.parse(path.read_text())
    names = imported_names(tree)
    for node in ast.walk(tree):
        resolve(node, names)
        if not isinstance(node, ast.Call):
            continue
        function = resolve(node.func, names)
        keywords = [keyword.arg for keyword in node.keywords]
        is_spelled_out = None not in keywords and not any(isinstance(value, ast.Starred) for value in node.args)
        if callable(function) and is_spelled_out:
            try:
                inspect.signature(function).bind(*node.args, **dict.fromkeys(keywords))
            except TypeError as error:
                pytest.fail(f"line {node.lineno}, {ast.unparse(node.func)}: {error}")
