"""The names in `embedshard` and `embedshard.torch`, and how each may be called."""

import dataclasses
import inspect
import types
import typing

import embedshard as es
import embedshard.torch
import torch

PROTOCOLS = {"__enter__", "__exit__", "__getitem__", "__deepcopy__"}
# Only the package makes these, from handles that are its own.
NO_CONSTRUCTOR = {"Fleet", "LocalFleet", "Table", "Prefetched", "SavedFeature"}
EMPTY = inspect.Parameter.empty


def ours(kind):
    return kind.__module__.split(".")[0] == "embedshard"


def text_of(default):
    """As repr, but it stays the same when a dataclass gains a field."""
    if not dataclasses.is_dataclass(default):
        return repr(default)
    fields = [(f.name, getattr(default, f.name), f.default) for f in dataclasses.fields(default)]
    given = ", ".join(f"{name}={value!r}" for name, value, usual in fields if value != usual)
    return f"{type(default).__name__}({given})"


def choices(hint):
    """The words of a Literal, and our classes in a union."""
    origin = typing.get_origin(hint)
    if origin is typing.Literal:
        return [repr(word) for word in typing.get_args(hint)]
    if origin not in (typing.Union, types.UnionType):
        return []
    members = typing.get_args(hint)
    classes = [each.__name__ for each in members if isinstance(each, type) and ours(each)]
    return classes + [choice for each in members for choice in choices(each)]


def hint_of(parameter, function):
    if not isinstance(parameter.annotation, str):
        return parameter.annotation
    try:
        return eval(parameter.annotation, getattr(inspect.unwrap(function), "__globals__", {}))
    except NameError:  # It is imported only for the type checker.
        return None


def call_lines(subject, function, bound=False):
    yield f"{subject}: can be called"
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    for place, parameter in enumerate(parameters):
        name, kind = parameter.name, parameter.kind
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{subject}: takes {kind.description} arguments"
            continue
        if kind != parameter.KEYWORD_ONLY:
            yield f"{subject}: takes {name} at position {place}"
        if kind != parameter.POSITIONAL_ONLY:
            yield f"{subject}: takes {name} by keyword"
        if parameter.default is EMPTY:
            yield f"{subject}: requires {name}"
        else:
            yield f"{subject}: {name} defaults to {text_of(parameter.default)}"
        for choice in choices(hint_of(parameter, function)):
            yield f"{subject}: {name} may be {choice}"


def member_lines(subject, kind, name):
    member = inspect.getattr_static(kind, name)
    if inspect.isfunction(getattr(kind, name, None)) or isinstance(member, classmethod):
        yield from call_lines(subject, getattr(kind, name), bound=inspect.isfunction(member))
        return
    yield f"{subject}: can be read"
    if issubclass(kind, Exception) and isinstance(member, str | bool):
        yield f"{subject}: is {member!r}"


def class_lines(subject, kind, names):
    for base in kind.__mro__[1:-1]:
        package = base.__module__.split(".")[0]
        if base in names:
            yield f"{subject}: derives from {names[base]}"
        elif package in ("builtins", "torch"):
            yield f"{subject}: derives from {package}'s {base.__name__}"
    if kind.__name__ not in NO_CONSTRUCTOR and not issubclass(kind, Exception):
        yield from call_lines(subject, kind)
    if kind.__hash__ is not None:
        yield f"{subject}: is hashable"
    if dataclasses.is_dataclass(kind):
        for place, field in enumerate(dataclasses.fields(kind)):
            yield f"{subject}: field {place} is {field.name}"
            yield f"{subject}.{field.name}: can be read"
    if issubclass(kind, tuple):
        yield f"{subject}: unpacks into {', '.join(kind._fields)}"
    for name in {name for base in kind.__mro__ if ours(base) for name in vars(base)}:
        if not name.startswith("_") or name in PROTOCOLS:
            yield from member_lines(f"{subject}.{name}", kind, name)


def attribute_lines(names):
    """Attributes that a constructor sets show only on real objects."""
    with es.local_fleet(1, "cpu", cpu_threads=1) as local, es.connect(local.addresses) as fleet:
        table = fleet.table("t", rows=4, dim=2, optimizer=es.SGD())
        modules = [es.torch.Embedding(table), es.torch.EmbeddingBag(table)]
        for thing in (local, fleet, table, *modules):
            for name in set(dir(thing)) - set(dir(type(thing))) - set(dir(torch.nn.Module())):
                if not name.startswith("_"):
                    yield f"{names[type(thing)]}.{name}: can be read"


def describe():
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (es, es.torch)
        for name in module.__all__
        if hasattr(module, name)
    }
    names = {thing: name for name, thing in exported.items() if isinstance(thing, type)}
    lines = set(attribute_lines(names))
    for subject, thing in exported.items():
        lines.add(f"{subject}: is exported")
        lines.update(f"{subject}: includes {choice}" for choice in choices(thing))
        if isinstance(thing, type) and ours(thing):
            lines.update(class_lines(subject, thing, names))
        elif inspect.isfunction(thing):
            lines.update(call_lines(subject, thing))
    return lines
