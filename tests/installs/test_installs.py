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
    """The oldest version of each package. An extra's floor replaces the layers' own."""
    groups = [PROJECT["project"]["optional-dependencies"][extra] for extra in extras]
    wanted = [x for group in (PROJECT["project"]["dependencies"], *groups) for x in group]
    return [*map("==".join, dict(x.split(">=") for x in wanted if ">=" in x).items())]


@pytest.fixture
def python(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)

    def run(*arguments):
        subprocess.run([tmp_path / "env/bin/python", *arguments], cwd=tmp_path, check=True)

    return run


def run_the_readme_s_code(python, count=None):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    python("-c", "".join(blocks[:count]) + "assert 'site-packages' in ka.__file__")


def run_what_needs_no_extra(python):
    run_the_readme_s_code(python, count=1)
    python(ROOT / "examples/tutorials/3_your_own_model.py")


def run_a_copy_of_the_examples(python, folder):
    shutil.copytree(ROOT / "examples", folder / "examples", dirs_exist_ok=True)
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
    run_what_needs_no_extra(python)
    python(*pip, "install", "pytest", "pytest-xdist", *floors("text", "plot"))
    run_the_readme_s_code(python)
    shutil.copytree(ROOT / "tests", tmp_path / "tests")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    parts = "arguments base core layers search generation text inspection plotting".split()  # noqa: SIM905
    on_two_cores = ("-n", "2", "--dist", "worksteal")
    python("-m", "pytest", "-q", *on_two_cores, *(f"tests/{part}" for part in parts))
    python(*pip, "install", f"{wheel}[examples]", *floors("text", "plot", "examples"))
    run_a_copy_of_the_examples(python, tmp_path)


def test_a_git_url_with_the_newest(python, tmp_path):
    install = ("-m", "pip", "--quiet", "install")
    python(*install, f"git+{ROOT.as_uri()}")
    run_what_needs_no_extra(python)
    # After a name, older versions of pip take no URL without a host.
    python(*install, f"keras_attention[examples] @ git+file://localhost{ROOT}")
    run_the_readme_s_code(python)
    run_a_copy_of_the_examples(python, tmp_path)
