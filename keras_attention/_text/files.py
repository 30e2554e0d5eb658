"""Writes beside the destination first, so that a full disk leaves what was there."""

import contextlib
import os
import uuid
from collections.abc import Iterator

import tensorflow as tf


@contextlib.contextmanager
def staged(folder: str, what: object) -> Iterator[str]:
    """Gives a scratch folder, whose files then move to the same places in `folder`."""
    files, scratch = tf.io.gfile, os.path.join(folder, f".{uuid.uuid4().hex}")
    try:
        files.makedirs(scratch)
        yield scratch
        for parent, _, names in list(files.walk(scratch)):
            files.makedirs(home := folder + parent.removeprefix(scratch))
            for name in names:
                files.rename(os.path.join(parent, name), os.path.join(home, name), overwrite=True)
    except (OSError, tf.errors.OpError) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "message", str(error))
        raise OSError(
            getattr(error, "errno", None), cause.rpartition("; ")[2], str(what)
        ) from error
    finally:
        with contextlib.suppress(tf.errors.OpError):
            files.rmtree(scratch)
