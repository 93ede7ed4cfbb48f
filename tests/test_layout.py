import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import ppl_models as ppl

ROOT = Path(__file__).parent.parent
ORDER = [
    *("errors", "settings", "processes", "hardware", "isolation", "seeding", "allocator"),
    *(
        "progress",
        "protocol",
        "data",
        "distributions",
        "infer",
        "train",
        "run",
        "text",
        "guides",
        "models",
    ),
    *("analysis", "cli"),
]


def files_of(layer):
    folder = ROOT / "guides" if layer == "guides" else ROOT / "ppl_models" / layer
    return list(folder.rglob("*.py")) if folder.is_dir() else [folder.with_suffix(".py")]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level <= 1
            yield from (f"{node.module}.{alias.name}" for alias in node.names if not node.level)


def test_every_part_has_a_place_in_the_order():
    parts = {path.stem for path in (ROOT / "ppl_models").iterdir()} - {"py", "templates"}
    assert {part for part in parts if not part.startswith("_")} | {"guides"} == set(ORDER)


def test_a_folder_imports_only_from_those_before_it():
    for place, layer in enumerate(ORDER):
        for file in files_of(layer):
            own = {n.split(".")[1] for n in imports_of(file) if n.startswith("ppl_models.")}
            assert own <= set(ORDER[: place + 1]), file


def test_only_the_command_imports_norbert_from_outside_its_folder():
    files = [
        file for layer in ORDER[:-1] for file in files_of(layer) if "norbert" not in file.parts
    ]
    assert len(files) > 100
    assert not [file for file in files if any("norbert" in name for name in imports_of(file))]


def test_every_public_name_resolves():
    assert [getattr(ppl, name).__name__ for name in ppl.__all__] == ppl.__all__


def test_help_does_not_import_torch():
    words = [sys.executable, "-X", "importtime", "-m", "ppl_models", "train", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "--learning-rate" in done.stdout
    assert "ppl_models.cli.parser" in done.stderr
    assert "torch" not in done.stderr


def test_no_modules_import_each_other_in_a_circle():
    """Not even for their types alone."""
    files = {
        ".".join(("ppl_models", *path.relative_to(ROOT).with_suffix("").parts)).replace(
            "ppl_models.ppl_models", "ppl_models"
        ): path
        for layer in ORDER
        for path in files_of(layer)
    }
    graph = {
        name: {each for full in imports_of(path) for each in (full, full.rpartition(".")[0])}
        for name, path in files.items()
    }
    assert len(graph) > 200 and "ppl_models.train.loop" in graph["ppl_models.run.fit"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_engine_names_no_site_or_setting_of_a_family():
    """`Run`'s methods for generating keep their documented arguments, and old runs their words."""
    words = re.compile(r'\bz_t\b|"z"|local_dim|global_dim|"conditional"|topic_steps|locals\(\)')
    for layer in ("data", "infer", "train", "run"):
        for file in files_of(layer):
            if file.name not in ("run.py", "migration.py"):
                assert not words.search(file.read_text(encoding="utf-8")), file
