"""The names and versions under which mechanisms are saved. A file names no code to import."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from elsewise.errors import InputError, check_count
from elsewise.mechanisms.base import Mechanism, is_built_in

MechanismClass = TypeVar("MechanismClass", bound=type[Mechanism])
Weights = dict[str, Tensor]


class Registration(NamedTuple):
    name: str
    version: int


_classes: dict[Registration, type[Mechanism]] = {}
_registrations: dict[type[Mechanism], Registration] = {}


def register(name: str, version: int = 1) -> Callable[[MechanismClass], MechanismClass]:
    """Let a `Mechanism` subclass be saved and loaded like the built-in ones.

    A program that loads such a file must first import the module that registers the class.

    Args:
        name: What files call it. Start it with your project's name, so that it stays unique.
        version: Raise it whenever the settings or weights change their form or meaning, and
            write `Mechanism.migrate` to bring older files up to date.

    Returns:
        A decorator for the class.

    >>> @ew.mechanisms.register("mylab.Line", version=1)
    ... class Line(ew.mechanisms.LinearGaussian):
    ...     pass
    >>> ew.SCM("age -> dose", {"dose": Line()}).fit(patients).save("line.safetensors")
    >>> type(ew.load("line.safetensors").mechanisms["dose"]).__name__
    'Line'
    """
    if not isinstance(name, str) or not name:
        raise InputError('register takes a name: write @register("mylab.Name", version=1).')
    check_count(version, "version")
    registration = Registration(name, int(version))

    def decorate(cls: MechanismClass) -> MechanismClass:
        if not (isinstance(cls, type) and issubclass(cls, Mechanism)):
            raise InputError(f"register takes a subclass of Mechanism, not {cls!r}.")
        for taken, holder in _classes.items():
            # A notebook's cell that runs again defines a new class of the same name.
            is_same = _full_name(holder) == _full_name(cls)
            is_ours = is_built_in(holder) and not is_built_in(cls)
            if taken.name == name and (is_ours or taken == registration and not is_same):
                raise InputError(f"{name!r} already names {_full_name(holder)}. Choose another.")
        _classes[registration], _registrations[cls] = cls, registration
        return cls

    return decorate


def registration_of(cls: type[Mechanism]) -> Registration | None:
    """A subclass does not inherit its parent's."""
    return _registrations.get(cls)


def registered_class(saved: Registration) -> type[Mechanism] | None:
    """The class of that very version if there is one, and else the newest of that name."""
    same_name = [registration for registration in _classes if registration.name == saved.name]
    return _classes[saved if saved in _classes else max(same_name)] if same_name else None


def migrated(
    cls: type[Mechanism], version: int, settings: dict[str, Any], weights: Weights
) -> tuple[dict[str, Any], Weights]:
    """What `version` of `cls` saved, as its registered version takes it."""
    current = _registrations.get(cls, Registration(cls.__name__, version))
    if version > current.version:
        raise InputError(
            f"The file holds version {version} of {current.name}, newer than the version "
            f"{current.version} here. Upgrade the package that defines it."
        )
    for earlier in range(version, current.version):
        settings, weights = cls.migrate(earlier, dict(settings), dict(weights))
    return settings, weights


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
