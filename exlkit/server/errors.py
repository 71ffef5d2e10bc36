"""Errors in OpenAI's shape, and the HTTP status of each class of error."""

from typing import Any

from exlkit.util.errors import BackendError, ExlkitError, PromptTooLongError

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class HttpError(ExlkitError):
    """An error that carries its HTTP status, and OpenAI's code for it where there is one."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def body(self) -> dict[str, Any]:
        if self.status >= 500:
            error_type = "server_error"
        else:
            error_type = _ERROR_TYPES.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": error_type, "param": None, "code": self.code}
        return {"error": error}


def as_http_error(error: Exception) -> HttpError:
    """Return what to tell the client of an error. The status depends on its class alone."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, PromptTooLongError):
        # LiteLLM and LangChain know an overflow only by these opening words.
        return HttpError(400, f"The prompt is too long. {error}", "context_length_exceeded")
    if isinstance(error, BackendError):
        return HttpError(500, str(error))
    if isinstance(error, ExlkitError):
        # A broken chat template counts here too, since a client gains nothing by trying again.
        return HttpError(400, str(error))
    return HttpError(500, "The server failed. Its log has the cause.")


def shutting_down() -> HttpError:
    return HttpError(503, "The server is shutting down.")
