import ast
import graphlib
from collections import Counter

from tests.support import ROOT, run_code

# Each row imports only from itself and from the rows above it.
LAYERS = [
    {"_private_torch", "_signatures", "_stored"},
    {"_arrays", "_messages"},
    *({name} for name in ("_rules", "_dispatch", "_walk", "_types", "_tree", "_inspect")),
    *({name} for name in ("_devices", "_rows", "_sequences", "_storage", "_loading")),
    *({name} for name in ("_conversion", "_distributed", "_testing", "_ops")),
    {"forms", "ops", "testing", "distributed"},
    {"__init__"},
    {"_adapters", "integrations"},
]
MOST_FILES_IN_A_FOLDER = 18


def import_graph():
    graph = {}
    for file in (ROOT / "transferable").rglob("*.py"):
        name = ".".join(file.relative_to(ROOT / "transferable").with_suffix("").parts)
        graph[name] = {
            (node.module.partition(".")[2] or node.names[0].name)
            for node in ast.walk(ast.parse(file.read_text()))
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "transferable"
        }
    return graph


def test_imports_flow_one_way():
    row = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    graph = import_graph()
    upward = [
        (module, imported)
        for module, imports in graph.items()
        for imported in imports
        if row.get(imported.partition(".")[0], row["__init__"]) > row[module.partition(".")[0]]
    ]
    assert upward == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph)


def test_no_folder_is_crowded():
    folders = Counter(file.parent.name for file in (ROOT / "transferable").rglob("*.py"))
    assert [name for name, count in folders.items() if count > MOST_FILES_IN_A_FOLDER] == []


def test_adapters_import_public_names_only():
    files = sorted((ROOT / "transferable/_adapters").glob("[a-z]*.py"))
    imported = {
        (file.stem, f"{getattr(node, 'module', '')}.{alias.name}".lstrip("."))
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    ours = {(file, name) for file, name in imported if name.startswith("transferable")}
    assert {file for file, _ in ours} == {file.stem for file in files}
    assert [entry for entry in ours if "._" in entry[1]] == []


def test_no_optional_library_is_imported():
    code = """
        import sys, torch
        DEPENDENCIES = ("transferable", "torch", "attr", "attrs")
        before = set(sys.modules)
        import transferable, transferable.distributed, transferable.testing
        transferable.transfer({"x": [torch.ones(1), object()]}, "meta", strict=True)
        added = set(sys.modules) - before
        print(sorted(
            name for name in added
            if name.partition(".")[0] not in {*sys.stdlib_module_names, *DEPENDENCIES}
            or name.startswith("torch._dynamo")
            or name.endswith((".pyg", ".transformers", ".tensordict", ".pydantic", ".msgspec"))
            or name.endswith((".torchvision", ".monai", ".mmengine"))
        ))
    """
    assert run_code(code) == "[]"


def test_a_users_registration_outranks_an_adapter_that_loads_later():
    code = """
        import torch, transferable
        transferable.register_leaf("transformers.BatchFeature")
        from transformers.feature_extraction_utils import BatchFeature
        print(transferable.leaves(BatchFeature({"x": torch.ones(1)})))
    """
    assert run_code(code) == "[]"
