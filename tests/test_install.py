import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from helpers import stories

ROOT = Path(__file__).parent.parent

SCRIPT = """
import sys, ppl_models.guides
from ppl_models.cli.main import main
assert all(each.__file__.startswith(sys.argv[1]) for each in (ppl_models, ppl_models.guides))
assert not main([*"train ht-hvae data.txt --out run --steps 1 --decoder".split(), sys.argv[2]])
assert not main("analyze run data.txt --out report.html".split())
sys.exit(main(["evaluate", "run", "data.txt", "--particles", "2", "--json"]))
"""


def test_the_wheel_is_whole_and_works_beside_a_users_own_guides_file(tmp_path, decoder):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    for folder in ("ppl_models", "guides"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    shutil.unpack_archive(next(source.glob("dist/*.whl")), site, "zip")
    ours = [*ROOT.glob("ppl_models/**/*.py"), *ROOT.glob("guides/*.py")]
    assert len(list(site.glob("ppl_models/**/*.py"))) == len(ours)

    work.mkdir()
    (work / "guides.py").write_text("raise SystemExit('the wrong guides')")
    (work / "data.txt").write_text("\n".join(stories(5)))
    words, environment = (
        [sys.executable, "-c", SCRIPT, site, decoder],
        os.environ | {"PYTHONPATH": str(site)},
    )
    printed = subprocess.check_output(words, cwd=work, env=environment)
    assert json.loads(printed.splitlines()[-1])["documents"] == 5
