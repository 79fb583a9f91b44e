"""Temporary changes to a model, which are undone on exit so that a live training run is unaffected."""

from collections.abc import Iterator
from contextlib import contextmanager

_ABSENT = object()


@contextmanager
def patch_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an instance attribute for the duration of the context, bypassing `__setattr__`."""
    attributes = vars(owner)
    previous = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if previous is _ABSENT:
            del attributes[name]
        else:
            attributes[name] = previous
