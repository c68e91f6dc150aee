"""Refusing an allocation that cannot fit, before it is made."""

import psutil

from bayes_cl.errors import InputError


def require_memory(what: str, size: int, alternative: str, copies: int = 6) -> None:
    """Refuse `what`, of `size` bytes, unless the `copies` that its algorithm holds at once fit."""
    total = psutil.virtual_memory().total
    if size * copies > total:
        raise InputError(
            f"{what} takes {size / 2**30:,.1f} GiB, and about {copies} times that to work on, "
            f"but this machine has {total / 2**30:.0f} GiB; {alternative}"
        )
