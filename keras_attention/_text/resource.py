"""A SentencePiece model as a TensorFlow resource. It is imported once a tokenizer is made."""

import hashlib
from typing import Any

from google.protobuf import empty_pb2, message, unknown_fields

from keras_attention._arguments import checks
from keras_attention._backend.extras import import_extra
from keras_attention._backend.modes import tf

# tensorflow-text's SentencePiece logs a line, at any log level, when it opens a model whose
# normalizer has no table of rules. So such a model is opened with a table that matches nothing: the
# size of its trie, a trie without keys, and no replacements. Appending it sets that one field.
NO_TABLE = b"\n\x08identity\x12\x00"
EMPTY_TABLE = b"\x1a\x88\x08\x12\x85\x08" + (1024).to_bytes(4, "little") + bytes(1024) + b"\0"


def is_whole(model: bytes) -> bool:
    """Whether the model is complete. One cut between two fields parses, but tokenizes wrongly."""
    try:
        fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(model))
    except message.DecodeError:
        return False
    return any(field.field_number == 3 for field in fields)  # the normalizer, which comes last


class SentencePieceResource(tf.saved_model.experimental.TrackableResource):
    """The model as a TensorFlow resource, named by a hash of its bytes.

    tensorflow-text's own resource has no name. A SavedModel's loader would confuse two unnamed
    resources, and under TensorFlow 2.19 setting the random seed would destroy one.
    """

    def __init__(self, model: bytes) -> None:
        super().__init__()
        self.model = model
        self.resource_handle  # noqa: B018  (creates it)

    def _create_resource(self) -> Any:
        module = import_extra("tensorflow_text.python.ops.sentencepiece_tokenizer", "text")
        name = f"vocabulary_{hashlib.sha256(self.model).hexdigest()}"
        return module.gen_sentencepiece_tokenizer.sentencepiece_op(self.model, shared_name=name)


def load(model: bytes) -> Any:
    """Creates tensorflow-text's tokenizer for `model`, which needs the special ids of `learn`."""
    if not isinstance(model, bytes):
        rule = "be a serialized SentencePiece model; make one with `Tokenizer.learn`"
        checks.refuse("model", rule, type(model))
    tensorflow_text = import_extra("tensorflow_text", "text")
    damaged = "`model` is not a whole SentencePiece model: it is cut off or damaged"
    if not is_whole(model):
        raise ValueError(f"{damaged}.")
    model += EMPTY_TABLE if NO_TABLE in model else b""
    try:
        tokenizer = tensorflow_text.SentencepieceTokenizer(model)
        tokenizer._model_resource = SentencePieceResource(model)
        special = tokenizer.id_to_string(tf.range(4)).numpy().tolist()
    except tf.errors.OpError as error:
        raise ValueError(f"{damaged} ({error.message}).") from None
    if special != [b"<pad>", b"<unk>", b"<s>", b"</s>"]:
        rule = "begin with <pad>, <unk>, <s> and </s>. Use `Tokenizer.learn`"
        checks.refuse("model", rule, special)
    return tokenizer
