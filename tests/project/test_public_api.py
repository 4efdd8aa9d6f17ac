"""The public names and signatures. They can grow, and nothing here can change or go."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import transferable

MODULES = [
    "",
    ".distributed",
    ".forms",
    ".integrations.fabric",
    ".integrations.lightning",
    ".ops",
    ".testing",
]


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def describe(name, value):
    if inspect.ismodule(value):
        return [name]
    if not callable(value):
        return [name]
    if not inspect.isclass(value):
        return [name + signature(value)]
    bases = [base.__name__ for base in value.__bases__ if base.__name__ != "object"]
    members = [
        f"{name}.{member}{signature(item) if inspect.isfunction(item) else ''}"
        for member, item in sorted(vars(value).items())
        if not member.startswith("_")
    ]
    return [f"class {name}({', '.join(bases)})", *members]


def public_api():
    modules = [importlib.import_module(f"transferable{suffix}") for suffix in MODULES]
    return [
        line
        for module in modules
        for name in sorted(module.__all__)
        for line in describe(f"{module.__name__}.{name}", getattr(module, name))
    ]


def test_names_and_signatures():
    assert public_api() == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_nothing_is_public_by_accident():
    found = pkgutil.walk_packages(transferable.__path__, "transferable.")
    public = {module.name for module in found if "._" not in module.name}
    assert public == {f"transferable{suffix}" for suffix in [*MODULES[1:], ".integrations"]}
    for suffix in MODULES:
        module = importlib.import_module(f"transferable{suffix}")
        names = {name for name in vars(module) if not name.startswith("_")}
        assert names - {each.rpartition(".")[2] for each in public} <= set(module.__all__)
