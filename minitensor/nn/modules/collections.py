"""Modules that hold a dict of modules, or a list or dict of parameters."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from minitensor.core.parameter import Parameter
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module

Entries = Mapping[str, Any] | Iterable[tuple[str, Any]]


class _Dict(Module):
    """What a dict can do, given `keys` and square brackets."""

    def keys(self) -> Any:
        raise NotImplementedError

    def __getitem__(self, key: str) -> Any:
        raise NotImplementedError

    def __setitem__(self, key: str, value: Any) -> None:
        raise NotImplementedError

    def __delitem__(self, key: str) -> None:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.keys())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, key: object) -> bool:
        return key in self.keys()

    def values(self) -> Iterable[Any]:
        return [self[key] for key in self]

    def items(self) -> Iterable[tuple[str, Any]]:
        return [(key, self[key]) for key in self]

    def pop(self, key: str) -> Any:
        value = self[key]
        del self[key]
        return value

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def update(self, entries: Entries | _Dict) -> None:
        for key, value in entries.items() if isinstance(entries, Mapping | _Dict) else entries:
            self[key] = value


class ModuleDict(_Dict):
    """A dict whose modules are registered as children, in the order in which they were added."""

    def __init__(self, modules: Entries | None = None) -> None:
        super().__init__()
        if modules is not None:  # a subclass's `update` may mean something else
            self.update(modules)

    def keys(self) -> Any:
        return self._modules.keys()

    def __getitem__(self, key: str) -> Any:
        return self._modules[key]

    def __setitem__(self, key: str, value: Module) -> None:
        self.add_module(key, value)

    def __delitem__(self, key: str) -> None:
        del self._modules[key]


def _learnable(value: Any) -> Any:
    return Parameter(value) if isinstance(value, Tensor) and not isinstance(value, Parameter) else value


def _described(entries: Iterable[tuple[Any, Any]]) -> list[str]:
    def describe(value: Any) -> str:
        if not isinstance(value, Tensor):
            return f"Object of type: {type(value).__name__}"
        return f"Parameter containing: [{value.dtype} of size {'x'.join(map(str, value.shape))}]"

    return [f"({key}): {describe(value)}" for key, value in entries]


class ParameterList(Module):
    """A list whose tensors become parameters. It may hold other values too."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self._length = 0
        if values is not None:
            self.extend(values)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def _name_at(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for a ParameterList of {len(self)} values")
        return str(operator.index(index) % len(self))

    def __getitem__(self, index: int | slice) -> Any:
        return ParameterList(list(self)[index]) if isinstance(index, slice) else getattr(self, self._name_at(index))

    def __setitem__(self, index: int, value: Any) -> None:
        setattr(self, self._name_at(index), _learnable(value))

    def append(self, value: Any) -> Self:
        setattr(self, str(len(self)), _learnable(value))
        self._length += 1
        return self

    def extend(self, values: Iterable[Any]) -> Self:
        if isinstance(values, Tensor):
            raise TypeError("ParameterList: expected an iterable of values, not one tensor; put it in a list")
        for value in list(values):
            self.append(value)
        return self

    def __iadd__(self, values: Iterable[Any]) -> Self:
        return self.extend(values)

    def _child_reprs(self) -> list[str]:
        return _described(enumerate(self))


class ParameterDict(_Dict):
    """A dict whose tensors become parameters. As in PyTorch, the entries of a plain dict are added in sorted order."""

    def __init__(self, parameters: Entries | None = None) -> None:
        super().__init__()
        self._keys: dict[str, None] = {}
        if parameters is not None:
            self.update(parameters)

    def keys(self) -> Any:
        return self._keys.keys()

    def _known(self, key: str) -> str:
        if key not in self:
            raise KeyError(key)
        return key

    def __getitem__(self, key: str) -> Any:
        return getattr(self, self._known(key))

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self:
            self._check_name("parameter", key, "_parameters")
        setattr(self, key, _learnable(value))
        self._keys[key] = None

    def __delitem__(self, key: str) -> None:
        delattr(self, self._known(key))
        del self._keys[key]

    def update(self, entries: Entries | _Dict) -> None:
        is_plain = isinstance(entries, Mapping) and not isinstance(entries, OrderedDict)
        super().update(sorted(dict(entries).items()) if is_plain else entries)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def popitem(self) -> tuple[str, Any]:
        key = next(reversed(self._keys), None)
        if key is None:
            raise KeyError("popitem: the ParameterDict is empty")
        return key, self.pop(key)

    def copy(self) -> ParameterDict:
        return ParameterDict(self.items())

    def _child_reprs(self) -> list[str]:
        return _described(self.items())
