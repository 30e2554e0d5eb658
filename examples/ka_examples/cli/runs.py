"""A run's `--out` folder, which belongs to one command and to one process at a time."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from ka_examples.cli import process
from ka_examples.data.files import write_json

FORMAT = 1
RESULTS = ("checkpoint.npz", "metrics.json", "model.keras", "saved_model")


def has_locks(folder: Path) -> bool:
    """Whether files in `folder` can be locked. Raises `OSError` if none can be written there.

    Network file systems refuse locks with many error numbers. filelock takes some for another
    run's lock, and for one it leaves a marker file that would outlive a killed run. This tries a
    file that nobody else can hold, so any refusal is the file system's.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
    return True


class Run:
    """Claims `out` before any work. A folder of other results is refused, and left as it is.

    `command` holds all that decides the results. If `out` has this command's finished run, the
    process ends with its figures.
    """

    def __init__(self, out: Path, command: dict[str, Any], also: tuple[str, ...] = ()) -> None:
        """`also` names any further files that the run writes."""
        process.require("filelock")
        import filelock

        self.out, self.checkpoint = out, out / "checkpoint.npz"
        self._record: dict[str, Any] = {"format": FORMAT, "command": command}
        self._lock = filelock.FileLock(out / ".lock", blocking=False)
        try:
            out.mkdir(parents=True, exist_ok=True)
            if has_locks(out):
                self._lock.acquire()
            else:
                print(
                    f"{out} is on a file system without locks, so a second run in this folder "
                    "cannot be detected. Do not start one."
                )
        except filelock.Timeout:
            self._refuse("is in use by a run that is still going")
        except OSError as error:
            self._refuse(f"cannot be written: {error.strerror}")
        ours = (out / "run.json").exists()
        held = [name for name in (*RESULTS, *(() if ours else also)) if (out / name).exists()]
        if held or ours:
            self._adopt(held)
        write_json(out / "run.json", self._record)

    def remember(self, name: str, value: Any) -> Any:
        """`value`, unless this run has one already: a later version may choose otherwise."""
        value = self._record.setdefault(name, value)
        write_json(self.out / "run.json", self._record)
        return value

    def finish(self, metrics: dict[str, Any]) -> None:
        """`metrics.json` comes last, and so marks a run as finished."""
        write_json(self.out / "metrics.json", metrics)
        self.checkpoint.unlink(missing_ok=True)
        self.release()
        print(f"Saved in {self.out}: {', '.join(sorted(x.name for x in self.out.iterdir()))}")

    def release(self) -> None:
        if self._lock.is_locked:
            self._lock.release()
            with contextlib.suppress(OSError):  # on Windows, if another process has just opened it
                Path(self._lock.lock_file).unlink()

    def _adopt(self, held: list[str]) -> None:
        try:
            record = json.loads((self.out / "run.json").read_text())
            version, theirs = record["format"], dict(record["command"])
        except (OSError, ValueError, KeyError, TypeError):
            self._refuse(f"holds another run's {', '.join(held or ['run.json'])}")
        if version != FORMAT:
            self._refuse("holds a run of a later version of keras_attention")
        if not held:
            return  # that run stopped before it had anything to lose
        mine = self._record["command"]
        if differences := [
            f"{name} {theirs.get(name)}, not {mine.get(name)}"
            for name in (["script"] if theirs.get("script") != mine.get("script") else mine)
            if theirs.get(name) != mine.get(name)
        ]:
            self._refuse(f"holds another run ({'; '.join(differences)})")
        if "metrics.json" in held:
            self.release()
            print((self.out / "metrics.json").read_text(), end="")
            print(f"This run is finished, in {self.out}. To train again, choose another --out.")
            sys.exit(0)
        self._record = record

    def _refuse(self, reason: str) -> NoReturn:
        self.release()
        sys.exit(f"{self.out} {reason}. Choose another folder with --out.")
