"""The public interface as data, and what counts as breaking it."""

import argparse
import inspect
from unittest import mock

import keras_attention as ka
from keras_attention._arguments.options import QueryOptions
from tests import helpers

MODULES = [ka, ka.inspection, ka.ops, ka.plotting, ka.text]
SCRIPTS = [
    "bottleneck",
    "chat",
    "combine",
    "copy_task",
    "generate",
    "recall",
    "scaling",
    "translate",
    "weights",
]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def parameters(function):
    """[name, kind, default], where a parameter that must be given has no default."""
    found = [
        [x.name, x.kind.name, *([] if x.default is x.empty else [repr(x.default)])]
        for x in inspect.signature(function).parameters.values()
    ]
    if getattr(function, "__name__", "") == "attend":  # whose `**options` are these
        options = QueryOptions._field_defaults.items()
        found += [[name, "KEYWORD_ONLY", repr(default)] for name, default in options]
    return found


def flags(script):
    class Parsed(Exception):
        pass

    def parse(parser):
        raise Parsed(parser._actions)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", parse):
            helpers.script(script).main()
    except Parsed as parsed:
        (actions,) = parsed.args
    return [
        [
            name,
            "KEYWORD_ONLY" if x.option_strings else POSITIONAL[0],
            *[repr(x.default)][x.required :],
        ]
        for x in sorted(actions, key=lambda action: bool(action.option_strings))
        for name in x.option_strings or [x.dest]
    ]


def interface():
    found = {f"examples/{script}.py": flags(script) for script in SCRIPTS}
    for module in MODULES:
        for name in module.__all__:
            public, path = getattr(module, name), f"{module.__name__}.{name}"
            if callable(public):
                found[path] = parameters(public.__init__ if hasattr(public, "call") else public)
            if inspect.isclass(public) and issubclass(public, ka.AttentionBase):
                own = {name for name, *_ in found[path]}  # its `**kwargs` are the base's others
                found[path] += [x for x in parameters(ka.AttentionBase.__init__) if x[0] not in own]
            if inspect.isclass(public):
                for method, member in inspect.getmembers(public, inspect.isroutine):
                    ours = (getattr(member, "__module__", "") or "").startswith("keras_attention")
                    if ours and (method == "__call__" or not method.startswith("_")):
                        found[f"{path}.{method}"] = parameters(member)
    return found


def breaks(old, new):
    """Why a call that fitted the `old` parameters could fail, or change, with the `new`."""
    now = {name: (kind, default) for name, kind, *default in new}
    for position, (name, kind, *default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
        elif now[name][0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is passed in another way"
        elif kind in POSITIONAL and [x[0] for x in new].index(name) != position:
            yield f"{name} has moved"
        elif default and now[name][1] != default:
            yield f"{name} has another default"
    for name, kind, *default in new:
        if name not in [x[0] for x in old] and not default and not kind.startswith("VAR_"):
            yield f"{name} is new and required"
