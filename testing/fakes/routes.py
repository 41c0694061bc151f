"""Each platform's paths and authentication."""

import re

from .errors import HttpError, require

PATHS = {
    None: r"/v1/(?P<api>messages|responses|chat/completions)",
    "azure": r"/openai/((?P<api>responses)|deployments/(?P<model>[^/]+)/chat/completions)",
    "bedrock": r"/model/(?P<model>.+)/invoke",
    "vertex": r"/v1/projects/[^/]+/locations/[^/]+/publishers/anthropic/models/(?P<model>[^/]+):rawPredict",
}


def parse_route(request, rules):
    """Return the API that the path names, and the model if the path names one."""
    match = re.fullmatch(PATHS[rules.cloud], request.path)
    api = match and (match.groupdict().get("api") or rules.apis[0])
    if request.method != "POST" or api not in rules.apis:
        is_other_route = api == "chat/completions" and "responses" in rules.apis
        raise HttpError(404, "This model is only supported in v1/responses." if is_other_route else "Not found.")
    require(rules.cloud != "azure" or "api-version" in request.query, "The api-version parameter is required.")
    return api, match.groupdict().get("model")


def is_authenticated(request, raw_body, rules, key):
    authorization = request.headers.get("authorization", "")
    if rules.cloud == "bedrock" and authorization.startswith("AWS4-HMAC-SHA256"):
        return _has_valid_signature(request, raw_body, key)
    key_header = {("anthropic", None): "x-api-key", ("openai", "azure"): "api-key"}.get((rules.provider, rules.cloud))
    return authorization == f"Bearer {key}" or request.headers.get(key_header or "") == key


def _has_valid_signature(request, raw_body, secret_key):
    """Sign the request as it arrived, so that a header or URL that changed after signing is detected."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    pattern = r"Credential=(\w+)/\d+/([\w-]+)/bedrock/\w+, SignedHeaders=(\S+), Signature=(\w+)"
    key_id, region, names, signature = re.search(pattern, request.headers["authorization"]).groups()
    headers = {name: request.headers[name] for name in names.split(";")}
    received = AWSRequest("POST", f"http://{request.host}{request.raw_path}", headers, raw_body)
    received.context["timestamp"] = request.headers["x-amz-date"]
    signer = SigV4Auth(Credentials(key_id, secret_key), "bedrock", region)
    return signature == signer.signature(signer.string_to_sign(received, signer.canonical_request(received)), received)
