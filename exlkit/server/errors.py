"""Errors in OpenAI's shape."""

from typing import Any

from exlkit.util.errors import ExlkitError, PromptTooLongError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class HttpError(ExlkitError):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @classmethod
    def of_request(cls, error: ExlkitError) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
        return cls(400, str(error), code)

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}
