"""Errors that reach users. Each has a stable code and a message that names the cause."""


class ClearlineError(Exception):
    """Something went wrong that the user can understand without a traceback."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class UsageError(ClearlineError):
    """A wrong call or site file."""


class InvalidInput(ClearlineError):
    """The input itself is at fault, so no retry and no other model can help."""


class ModelError(ClearlineError):
    """A bundle is refused, or its model gives no sound answer. It says nothing of the input."""
