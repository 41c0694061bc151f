"""HTTP errors, and each provider's error schema."""

from http import HTTPStatus

ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}
GOOGLE_STATUSES = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED", 500: "INTERNAL"}


class HttpError(Exception):
    def __init__(self, status, message, *, param=None, code=None, details=None, headers=None, under_200=False):
        super().__init__(message)
        self.status, self.param, self.code, self.details, self.headers = status, param, code, details, headers
        self.http_status = 200 if under_200 else status

    def build_body(self, provider):
        error = {"message": str(self)} | ({"details": self.details} if self.details else {})
        match provider:
            case "anthropic":
                return {"type": "error", "error": error | {"type": ANTHROPIC_TYPES.get(self.status, "api_error")}}
            case "google":
                name = GOOGLE_STATUSES.get(self.status, "UNAVAILABLE")
                return [{"error": error | {"code": self.status, "status": name}}]
            case "openrouter":
                return {"error": error | {"code": self.status, "metadata": {}}}
            case "litellm":
                return {"error": error | {"type": self.code, "param": self.param, "code": str(self.status)}}
            case "vllm":
                name = HTTPStatus(min(self.status, 503)).phrase.replace(" ", "").removesuffix("Error") + "Error"
                return {"error": error | {"type": name, "param": self.param, "code": self.status}}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            kind = "requests" if self.code == "rate_limit_exceeded" else "insufficient_quota"
        return {"error": error | {"type": kind, "param": self.param, "code": self.code}}


def require(condition, message, param=None, code=None):
    if not condition:
        raise HttpError(400, message, param=param, code=code)


def validate_keys(mapping, allowed, where=""):
    if allowed is not None and not mapping.keys() <= allowed:
        name = where + min(mapping.keys() - allowed)
        raise HttpError(400, f"Unsupported parameter: '{name}'.", param=name, code="unsupported_parameter")
