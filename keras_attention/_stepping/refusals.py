"""Finds the layer that keeps a model from generating, and says what it does."""

from typing import Any, NoReturn

from keras_attention._backend.keras_private import all_layers
from keras_attention._backend.tensors import Shape
from keras_attention._stepping.model import SequenceModel
from keras_attention._stepping.roles import Flat, close, values
from keras_attention._stepping.sites import LAYER_CALL, Record, Site
from keras_attention._stepping.trial import paired


def name_of(layer: Any) -> str:
    return repr(getattr(layer, "path", None) or layer.name)


def refuse_stateful(model: SequenceModel) -> None:
    for layer in all_layers(model.layer):
        if getattr(layer, "stateful", False) is True:
            raise ValueError(
                f"{name_of(layer)} has `stateful=True`, so its result depends on earlier calls. "
                "The cache carries the state instead: build the model with `stateful=False`, and "
                "copy the weights with `set_weights`."
            )


def refuse_other_rate(root: Site, whole: Record, length: int, output: Shape) -> NoReturn:
    """For a model that does not give one output for each of the `length` positions."""

    def changes_the_rate(site: Site, call: Record) -> bool:
        given: list[Any] = [
            x for x, role in zip(call.given, site.given, strict=False) if role and role.varies
        ]
        made = next((x for x in call.made if x is not None), None)
        if not given or made is None or len(given[0].shape) < 2 or given[0].shape[1] < length:
            return False
        if len(made.shape) < min(len(given[0].shape), 3):
            return True
        return not length <= made.shape[1] < 2 * given[0].shape[1]

    calls = [site for site, call in paired(root, whole) if changes_the_rate(site, call)]
    layers = [site.layer for site in calls if site.method == LAYER_CALL] or [root.layer]
    raise ValueError(
        f"{name_of(layers[-1])} changes the number of positions: on {length} of them, the model "
        f"gives an output of shape {output}. A step needs one output for each position. Use a "
        "stride of 1 and `return_sequences=True`, or step only the layers before or after it."
    )


def refuse_unstable(model: SequenceModel, root: Site) -> NoReturn:
    """For a model whose outputs at the first positions were not the same in all trials."""
    tokens, tolerance = model.trial_tokens, model.tolerance
    first, again, in_a_batch = map(model.record, (tokens[:1], tokens[:1], tokens))
    if site := first_difference(root, first, again, tolerance):
        raise ValueError(
            f"{name_of(site.layer)} gives other results each time, also with `training=False`: it "
            "draws random numbers, or keeps a state between calls. Turn that off for generating."
        )
    if site := first_difference(root, first, in_a_batch, tolerance):
        raise ValueError(
            f"{name_of(site.layer)} mixes the examples of a batch, as `BatchNormalization` does "
            "when it is called with `training=True`. Each text must depend on its own row alone."
        )

    def culprit(site: Site) -> Site | None:
        result = next(filter(None, site.made), None)
        if result is None or result.causal or not all(x.causal for x in site.given if x):
            return None
        return next(filter(None, map(culprit, site.children.values())), site)

    raise ValueError(
        f"{name_of((culprit(root) or root).layer)} reads later positions, or their number, so the "
        "model has learned from tokens that do not exist yet while generating. Give attention "
        '`use_causal_mask=True` and convolutions `padding="causal"`. If the tokens are another '
        "input, name it with `target`."
    )


def first_difference(root: Site, small: Record, large: Record, tolerance: float) -> Site | None:
    """The innermost call that makes different results from the same arguments in two passes.

    `large` may have more rows and positions than `small`. Those are not compared.
    """
    ours, theirs = dict(paired(root, small)), dict(paired(root, large))

    def same(small: Flat, large: Flat) -> bool:
        for a, b in zip(small, large, strict=False):
            if a is not None and b is not None:
                a, b = values(a), values(b)
                if a.ndim == b.ndim and not close(a, b[tuple(map(slice, a.shape))], tolerance):
                    return False
        return True

    def search(site: Site) -> Site | None:
        a, b = ours.get(site), theirs.get(site)
        if a is None or b is None or same(a.made, b.made) or not same(a.given, b.given):
            return None
        return next(filter(None, map(search, site.children.values())), site)

    return search(root)
