import inspect
import re

import pytest

import fairdyn


def list_undocumented_parameters(function, documentation):
    names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls", "_")]
    return [name for name in names if not re.search(rf"\b{name}\b", documentation or "")]


def test_all_lists_exactly_the_lazy_exports():
    assert sorted(fairdyn.__all__) == sorted(fairdyn._MODULE_BY_NAME)


@pytest.mark.parametrize("name", sorted(set(fairdyn.__all__) - {"InputError"}))
def test_public_name_documents_every_parameter(name):
    exported = getattr(fairdyn, name)
    assert exported.__doc__
    if not inspect.isclass(exported):
        assert not list_undocumented_parameters(exported, exported.__doc__)
        return
    documentation = exported.__doc__
    if inspect.isfunction(initializer := vars(exported).get("__init__")):
        assert not list_undocumented_parameters(initializer, documentation + (initializer.__doc__ or ""))
    for method_name, method in vars(exported).items():
        is_override = any(hasattr(base, method_name) for base in exported.__mro__[1:])
        if inspect.isfunction(method) and not method_name.startswith("_") and not is_override:
            assert not list_undocumented_parameters(method, method.__doc__), method_name
