"""The last commit, installed in new environments outside the checkout: `make installs`."""

import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def floors(*extras):
    groups = [PROJECT["project"]["optional-dependencies"][extra] for extra in extras]
    wanted = [x for group in (PROJECT["project"]["dependencies"], *groups) for x in group]
    return [x.replace(">=", "==") for x in wanted if ">=" in x]


@pytest.fixture
def python(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)

    def run(*arguments):
        subprocess.run([tmp_path / "env/bin/python", *arguments], cwd=tmp_path, check=True)

    return run


def run_the_readme_s_model(python):
    (model,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL
    )
    python("-c", model + "assert 'site-packages' in ka.__file__")


def run_a_copy_of_the_examples(python, folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    python("examples/copy_task.py", "--model=dot", "--length=4", "--steps=20")
    python("examples/translate.py", "--minutes=0.1", "--beam-size=1", "--out=run")
    python("examples/translate.py", "--load=run", "--plot=picture.png", "the man sleeps")
    assert (folder / "picture.png").is_file()


def test_the_wheel_with_the_oldest_declared_versions(python, tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    pip = ("-m", "pip", "--quiet")
    python(*pip, "install", *(x.replace(">=", "==") for x in PROJECT["build-system"]["requires"]))
    python(*pip, "wheel", "--no-deps", "--no-build-isolation", "./clone")
    shutil.rmtree(tmp_path / "clone")
    (wheel,) = tmp_path.glob("*.whl")
    python(*pip, "install", wheel, *floors())
    run_the_readme_s_model(python)
    python(*pip, "install", f"{wheel}[examples]", *floors("text", "plot", "examples"))
    run_a_copy_of_the_examples(python, tmp_path)


def test_a_git_url_with_the_newest(python, tmp_path):
    install = ("-m", "pip", "--quiet", "install")
    python(*install, f"git+{ROOT.as_uri()}")
    run_the_readme_s_model(python)
    # After a name, older versions of pip take no URL without a host.
    python(*install, f"keras_attention[examples] @ git+file://localhost{ROOT}")
    run_a_copy_of_the_examples(python, tmp_path)
