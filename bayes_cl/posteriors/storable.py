"""The classes of belief that a checkpoint can hold, users' own among them."""

from typing import Any, ClassVar


class Storable:
    """Derive a dataclass from this, and checkpoints hold its fields and give it back whole.

    The library's posteriors and precisions derive from it, and so their subclasses do. A file holds
    the class's name and no code, so the class must be defined before the file is loaded.
    """

    defined: ClassVar[dict[str, dict[str, type]]] = {}  # by name, and then by module

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        Storable.defined.setdefault(cls.__qualname__, {})[cls.__module__] = cls
