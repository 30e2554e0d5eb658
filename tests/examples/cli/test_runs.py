import errno
import fcntl
import os

import pytest

from ka_examples.cli.runs import Run
from ka_examples.data.files import atomic_write

COMMAND = {"script": "translate", "seed": 0}


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def assert_refused(out, command, message):
    before = contents(out)
    with pytest.raises(SystemExit, match=message):
        Run(out, command, also=("alignment.png",))
    assert contents(out) == before


@pytest.mark.parametrize("name", ["model.keras", "metrics.json", "alignment.png", "run.json"])
def test_files_of_unknown_origin_are_never_replaced(name, tmp_path):
    (tmp_path / name).write_text("precious")
    assert_refused(tmp_path, COMMAND, f"holds another run's {name}")


def test_a_run_s_life(tmp_path, capsys):
    (tmp_path / "corpus.tsv").write_text("other files do no harm")
    Run(tmp_path, {**COMMAND, "seed": 5}).release()  # stopped with nothing to lose
    run = Run(tmp_path, COMMAND)
    assert_refused(tmp_path, COMMAND, "still going")
    assert run.remember("width", 128) == 128
    run.checkpoint.write_bytes(b"state")
    run.release()

    assert_refused(tmp_path, {**COMMAND, "seed": 1}, r"another run \(seed 0, not 1\)")
    run = Run(tmp_path, COMMAND)
    assert run.remember("width", 256) == 128
    run.finish({"bleu": 12.5})
    assert not run.checkpoint.exists()

    assert_refused(tmp_path, {"script": "scaling"}, "script translate, not scaling")
    assert_refused(tmp_path, COMMAND, "^0$")
    assert '"bleu": 12.5' in capsys.readouterr().out


# 524 is the Linux kernel's own ENOTSUPP, which some network file systems let through.
NO_LOCKS = ["ENOLCK", "ENOSYS", "EOPNOTSUPP", "EINVAL", "EPERM", "EACCES", "EAGAIN", "EIO", "524"]


@pytest.mark.parametrize("name", NO_LOCKS)
def test_a_run_on_a_file_system_without_locks(name, tmp_path, monkeypatch, capsys):
    def flock(*_):
        number = getattr(errno, name, None) or int(name)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    killed = Run(tmp_path, COMMAND)  # It never releases the folder.
    killed.checkpoint.write_bytes(b"state")
    assert "without locks" in capsys.readouterr().out
    assert_refused(tmp_path, {**COMMAND, "seed": 1}, r"another run \(seed 0, not 1\)")
    Run(tmp_path, COMMAND).finish({})
    assert {x.name for x in tmp_path.iterdir()} == {"metrics.json", "run.json"}


def test_a_full_disk_leaves_the_earlier_folder_and_success_replaces_it(tmp_path):
    def save(name, error=None):
        with atomic_write(tmp_path / "saved") as partial:
            partial.mkdir()
            (partial / name).write_text(name)
            if error:
                raise error

    save("first")
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match=r"Cannot write .*saved: No space"):
        save("second", OSError(errno.ENOSPC, "No space"))
    assert contents(tmp_path) == before
    save("third")
    assert list(contents(tmp_path).values()) == [b"third"]
