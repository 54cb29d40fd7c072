"""The tables that map stored class names to modules, and stored tree keys to fields."""

import dataclasses
from importlib import import_module
from pathlib import Path

import pytest
from support.model_files import write_raw_model_file
from support.processes import run_python_subprocess

import boscage
from boscage.formats import serialization
from boscage.trees.model import TreeEnsemble

SAMPLE_DIRECTORY = Path(__file__).with_name("samples")


def test_module_table_matches_class_registry():
    package_directory = Path(boscage.__file__).parent
    for path in package_directory.rglob("*.py"):
        if "@register_serializable(" in path.read_text(encoding="utf-8"):
            import_module(".".join(path.relative_to(package_directory.parent).with_suffix("").parts))
    registered_modules = {
        stored_name: cls.__module__
        for stored_name, cls in serialization._classes_by_stored_name.items()
        if cls.__module__.startswith("boscage.")
    }
    assert registered_modules == serialization._MODULES_BY_STORED_NAME


def test_checkpoint_loads_in_fresh_process_without_importing_other_families():
    script = "import sys, boscage; print(type(boscage.load(sys.argv[1])).__module__, *sys.modules, sep='\\n')"
    path = SAMPLE_DIRECTORY / "boosting-checkpoint.1.boscage"
    checkpoint_module, *imported_modules = run_python_subprocess(["-c", script, str(path)])
    assert checkpoint_module == "boscage.estimators.boosting.checkpoint"
    other_families = tuple(f"boscage.estimators.{name}" for name in ("auto", "cascade", "converted", "forests"))
    assert not [name for name in imported_modules if name.startswith(other_families)]


@pytest.mark.parametrize("tag", ["model", "unfitted"])
@pytest.mark.parametrize("name", ["colorsys", "boscage.estimators.converted", "ReviewQueue", "NovelClassifier"])
def test_name_outside_module_table_imports_nothing(name, tag, tmp_path, monkeypatch):
    imported_modules = []
    monkeypatch.setattr(serialization, "import_module", imported_modules.append)
    state = {"dict": [["content", {tag: [name, None]}]]}
    write_raw_model_file(tmp_path / "model", {"version": 1, "content": {"model": ["TestContainer", state]}})
    with pytest.raises(boscage.ModelFileError, match=rf"'{name}'.*Upgrade Boscage"):
        boscage.load(tmp_path / "model")
    assert imported_modules == []


def test_every_tree_field_has_one_stored_key():
    field_names = [field.name for field in dataclasses.fields(TreeEnsemble)]
    assert sorted(serialization._TREE_FIELDS_BY_KEY.values()) == sorted(field_names)
