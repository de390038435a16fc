"""Calls between actors, and the names by which they find each other."""

from typing import Any

from ray.actor import ActorHandle
from ray.exceptions import RayTaskError

from clearline.errors import ClearlineError

Handle = ActorHandle[Any]


def scheduler_name(site: str) -> str:
    return f"{site}/scheduler"


def send(actor: Handle, method: str, *arguments: object) -> Any:
    """Start a call. The answer is an object reference, to `await` or `ray.get`."""
    return getattr(actor, method).remote(*arguments)


async def call(actor: Handle, method: str, *arguments: object) -> Any:
    """Raises the actor's own `ClearlineError`, or `RayError` if the actor is gone."""
    try:
        return await send(actor, method, *arguments)
    except RayTaskError as error:
        raise unwrapped(error) from None


def unwrapped(error: RayTaskError) -> BaseException:
    return error.cause if isinstance(error.cause, ClearlineError) else error
