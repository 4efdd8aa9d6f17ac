"""What `help` shows: each public name has an example that runs, and a signature that reads well."""

import ast
import doctest
import importlib
import inspect
import pydoc
import re
import typing

import pytest

import transferable
from tests.project.test_public_api import MODULES
from tests.ranks import on_two_ranks
from tests.support import ROOT

FIRST_LINE = "import torch, transferable as tr\n"
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)


def examples_in(folder):
    """Each docstring that has an example. The source is read, so none can hide from the search."""
    sources = {file: file.read_text() for file in sorted((ROOT / folder).rglob("*.py"))}
    return [
        doctest.DocTestParser().get_doctest(
            text,
            {"__name__": "__main__"},
            f"{file.stem}.{getattr(node, 'name', '__doc__')}",
            str(file),
            node.body[0].lineno - 1,
        )
        for file, source in sources.items()
        if ">>>" in source
        for node in ast.walk(ast.parse(source))
        if isinstance(node, DOCUMENTED) and ">>>" in (text := ast.get_docstring(node) or "")
    ]


def failures_of(example):
    report = []
    doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    return "".join(report)


def public_objects():
    """The public functions and classes, by name."""
    modules = [importlib.import_module(f"transferable{suffix}") for suffix in MODULES]
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in module.__all__
        if callable(getattr(module, name))
    }


def public_functions():
    """The public functions, and the public methods that the public classes define, by name."""
    found = public_objects()
    methods = {
        f"{name}.{member}": value
        for name, cls in found.items()
        if inspect.isclass(cls)
        for member, value in vars(cls).items()
        if inspect.isfunction(value) and not member.startswith("_")
    }
    return {name: value for name, value in found.items() if not inspect.isclass(value)} | methods


@pytest.mark.parametrize("example", examples_in("transferable"), ids=lambda example: example.name)
def test_an_example_prints_what_it_shows(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert example.examples[0].source == FIRST_LINE
    assert [line.source for line in example.examples if line.options.get(doctest.SKIP)] == []
    failures = failures_of(example)
    assert not failures, failures


def distributed_examples(rank):
    return [failures_of(example) for example in examples_in("transferable/_distributed")]


def test_the_distributed_examples_print_the_same_on_two_ranks():
    no_failures = [""] * len(transferable.distributed.__all__)
    assert on_two_ranks(distributed_examples)["distributed_examples"] == [no_failures] * 2


def test_each_public_name_has_an_example_that_uses_it():
    def has_example(name, value):
        if inspect.isclass(value) and transferable.TransferableError in value.__bases__:
            return True  # The base class shows how to catch them all.
        code = "".join(line.source for line in doctest.DocTestParser().get_examples(value.__doc__))
        return bool(code) if inspect.isclass(value) else name.replace("transferable", "tr") in code

    assert [name for name, value in public_objects().items() if not has_example(name, value)] == []


@pytest.mark.parametrize(("argument", "cls"), [("keep", "Keep"), ("pad", "Pad")])
def test_each_function_says_where_its_rules_are_explained(argument, cls):
    place = f"transferable.{cls}"
    assert f"``{argument}=`` is one" in pydoc.render_doc(place)
    silent = [
        name
        for name, function in public_functions().items()
        if argument in inspect.signature(function).parameters and place not in function.__doc__
    ]
    assert silent == []


def test_help_shows_each_signature_without_expanding_its_aliases():
    for name, function in public_functions().items():
        signature = str(inspect.signature(function))
        assert signature in pydoc.render_doc(function, renderer=pydoc.plaintext), name
        assert not re.search(r"\b(transferable|collections\.abc|typing)\.", signature), name


def test_the_annotations_can_be_evaluated():
    for value in (public_objects() | public_functions()).values():
        typing.get_type_hints(value)


def test_the_packages_docstring_names_each_function():
    functions = {name for name in transferable.__all__ if name.islower()}
    assert functions - set(re.findall(r"\w+", transferable.__doc__)) == set()
