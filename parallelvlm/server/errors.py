"""Errors in OpenAI's shape."""

import logging
from typing import Any

from parallelvlm.errors import ParallelVLMError, PromptTooLong, is_out_of_memory

TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, HEADERS.get(status, {})

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """A bug's details go to the log, and not to the client."""
        if isinstance(error, ApiError):
            return error
        if is_out_of_memory(error.__cause__ or error):
            return cls(503, "the server ran out of memory; try again, or with fewer frames")
        if isinstance(error, PromptTooLong):  # some clients know it only by OpenAI's words
            problem = f"this model's maximum context length is exceeded: {error}"
            return cls(400, problem, "messages", "context_length_exceeded")
        if isinstance(error, ParallelVLMError):
            return cls(400, str(error))
        logging.getLogger(__name__).error("a request failed", exc_info=error)
        return cls(500, "the server failed on this request; its log has the cause")

    def without_frames(self) -> "ApiError":
        """A traceback would keep the request's video alive until the next garbage collection."""
        bare = ApiError(self.status, str(self), self.param, self.code)
        bare.headers = self.headers
        return bare

    @property
    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
