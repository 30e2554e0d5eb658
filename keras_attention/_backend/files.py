"""Writes beside the destination first, so that a full disk leaves what was there."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from keras_attention._backend.modes import on_tensorflow, tf

GRAPH_FILE = "saved_model.pb"


def write_file(path: str | os.PathLike[str], content: bytes) -> None:
    scratch = Path(path).with_name(f".{uuid.uuid4().hex}")
    try:
        scratch.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_bytes(content)
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


@contextlib.contextmanager
def staged(folder: str) -> Iterator[str]:
    """Gives a scratch folder, whose files then move to the same places in `folder`.

    A server loads a folder as soon as it has a `saved_model.pb`, so that file is there only while
    the rest is whole. All goes through TensorFlow, as `folder` may be a `gs://` address.
    """
    files, scratch = tf.io.gfile, os.path.join(folder, f".{uuid.uuid4().hex}")
    try:
        files.makedirs(scratch)
        yield scratch
        if files.exists(graph := os.path.join(folder, GRAPH_FILE)):
            files.remove(graph)
        for parent, _, names in list(files.walk(scratch)):
            files.makedirs(home := folder + parent.removeprefix(scratch))
            for name in {*names} - {GRAPH_FILE}:
                files.rename(os.path.join(parent, name), os.path.join(home, name), overwrite=True)
        files.rename(os.path.join(scratch, GRAPH_FILE), graph)
    except (OSError, tf.errors.OpError) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "message", str(error))
        raise OSError(getattr(error, "errno", None), cause.rpartition("; ")[2], folder) from error
    finally:
        with contextlib.suppress(tf.errors.OpError):
            files.rmtree(scratch)


def check_can_export() -> None:
    if not on_tensorflow():
        raise ValueError("`export` needs the TensorFlow backend. Load the `.keras` file there.")


def as_in_saving() -> Any:
    """A graph that is traced inside is the one that saving would trace, and suits any server."""
    from tensorflow.python.saved_model import save_context

    return save_context.save_context(tf.saved_model.SaveOptions())


def traced(function: Callable[..., Any], signature: list[Any]) -> Any:
    """A `tf.function` to save, for inputs with the names and shapes of these `KerasTensor`s."""
    specs = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in signature]
    graph = tf.function(function, input_signature=specs, autograph=False)
    with as_in_saving():
        graph.get_concrete_function()
    return graph


def save_served(
    path: str | os.PathLike[str],
    signatures: dict[str, Any],
    layers: list[Any],
    seed_generators: list[Any],
) -> None:
    """A SavedModel whose `signatures` are `traced` functions that compute with these layers.

    Each is also an attribute of the loaded object, where `serving_default` is also `serve`.
    """
    root = tf.Module()
    # It holds only the variables, vocabularies and lookup tables that its root can reach.
    root.weights = [v.value for layer in layers for v in layer.variables]
    root.seeds = [x.state.value for x in seed_generators if x is not None]
    parts = [x for layer in layers for x in tf.train.TrackableView(layer).descendants()]
    root.resources = [
        x for x in parts if isinstance(x, tf.saved_model.experimental.TrackableResource)
    ]
    for name, function in signatures.items():
        for attribute in [name, "serve"] if name == "serving_default" else [name]:
            setattr(root, attribute, function)
    with staged(os.fspath(path)) as scratch:
        tf.saved_model.save(root, scratch, signatures=signatures)
        tell_inputs_from_outputs(os.path.join(scratch, GRAPH_FILE))


def tell_inputs_from_outputs(path: str) -> None:
    """ONNX has one set of names for both, so an input that has an output's name gets `input_`.

    tf2onnx reads the name of an input's spec. TensorFlow and LiteRT go by its key, which stays.
    """
    from tensorflow.core.protobuf import saved_model_pb2

    with tf.io.gfile.GFile(path, "rb") as file:
        saved = saved_model_pb2.SavedModel.FromString(file.read())
    for function in saved.meta_graphs[0].object_graph_def.concrete_functions.values():
        by_key = function.canonicalized_input_signature.tuple_value.values[1].dict_value.fields
        for name in {*by_key} & {*function.output_signature.dict_value.fields}:
            by_key[name].tensor_spec_value.name = f"input_{name}"
    with tf.io.gfile.GFile(path, "wb") as file:
        file.write(saved.SerializeToString())
