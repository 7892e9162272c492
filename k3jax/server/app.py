"""The routes, and who may use them."""

import hashlib
import hmac
import importlib.resources
import time
from collections.abc import Mapping, Sequence

import fastapi
import prometheus_client
from fastapi import Response
from starlette.exceptions import HTTPException

from k3jax.server import tokens
from k3jax.server.chat import ChatAnswer
from k3jax.server.completions import TextAnswer
from k3jax.server.errors import ApiError
from k3jax.server.exchange import Exchange, Service, error_response, json_response
from k3jax.server.messages import answer as messages
from k3jax.server.responses import answer as responses
from k3jax.server.responses.body import STATELESS

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    **{f"/{name}": (name, "text/javascript") for name in ("chat.js", "api.js", "view.js")},
    "/chat.css": ("chat.css", "text/css"),
}
# Even if a reply did reach the page as markup, it could run nothing and load nothing.
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}


def _find_key(headers: Mapping[str, str], keys: Sequence[str]) -> int | None:
    """Compares every key's digest, in constant time, so that not even a key's length shows."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    sent = [hashlib.sha256(x.strip().encode("latin-1")).digest() for x in given]
    digests = [hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in keys]
    matches = [i for x in sent for i, own in enumerate(digests) if hmac.compare_digest(x, own)]
    return matches[0] if matches else None


def make_app(service: Service) -> fastapi.FastAPI:
    served, started = service.served, int(time.time())

    async def authorize(request: fastapi.Request) -> None:
        keys, headers = served.config.api_keys, request.headers
        client = _find_key(headers, keys) if keys else 0
        if client is None:
            mend = "send Authorization: Bearer KEY, or x-api-key: KEY"
            raise ApiError(401, f"The API key is missing or wrong; {mend}.")
        if not keys and headers.get("sec-fetch-site") == "cross-site":
            raise ApiError(403, "Another site's page may not use a server that has no API key.")
        request.state.client = client

    app = fastapi.FastAPI(openapi_url=None)
    api = fastapi.APIRouter(dependencies=[fastapi.Depends(authorize)])
    card = {"id": served.names[0], "object": "model", "created": started, "owned_by": "k3jax"}
    card |= {"max_model_len": served.context, "supports_image_in": served.model is not None}

    @app.exception_handler(ApiError)
    async def refuse(request: fastapi.Request, error: ApiError) -> Response:
        if request.url.path != "/health":
            service.metrics.responses.labels(error.status).inc()
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: fastapi.Request, error: HTTPException) -> Response:
        message = f"There is no route {request.method} {request.url.path:.100}; see /v1/models."
        return error_response(ApiError(error.status_code, message), request.scope)

    @api.post("/v1/chat/completions")
    async def chat() -> Response:
        return Exchange(service, ChatAnswer)

    @api.post("/v1/completions")
    async def complete() -> Response:
        return Exchange(service, TextAnswer)

    @api.post("/v1/messages")
    async def message() -> Response:
        return Exchange(service, messages.MessageAnswer)

    @api.post("/v1/messages/count_tokens")
    async def count_message_tokens() -> Response:
        return Exchange(service, messages.count_tokens)

    @api.post("/v1/responses")
    async def respond() -> Response:
        return Exchange(service, responses.ResponseAnswer)

    @api.post("/v1/responses/input_tokens")
    async def count_response_tokens() -> Response:
        return Exchange(service, responses.count_tokens)

    async def refuse_state() -> Response:
        raise ApiError(404, f"This route needs stored state. {STATELESS}")

    for path in ("/v1/responses/{rest:path}", "/v1/conversations{rest:path}"):
        api.api_route(path, methods=["GET", "POST", "DELETE"])(refuse_state)

    @api.get("/v1/loads")
    async def loads() -> Response:
        return json_response(service.metrics.load().report())

    @api.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @api.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        if name not in served.names:
            raise ApiError(404, f"There is no model {name:.100}; this server has {card['id']}.")
        return json_response(card)

    @api.post("/tokenize")
    async def tokenize() -> Response:
        return Exchange(service, tokens.tokenize)

    @api.post("/detokenize")
    async def detokenize() -> Response:
        return Exchange(service, tokens.detokenize)

    @api.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        if not served.tokenizer:
            raise ApiError(404, "This model has no tokenizer.")
        return json_response(tokens.tokenizer_info(served))

    @app.get("/health")
    async def health() -> Response:
        service.worker.check()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def page(request: fastapi.Request) -> Response:
        name, kind = _PAGE_FILES[request.scope["route"].path]
        file = importlib.resources.files("k3jax.server") / "page" / name
        return Response(file.read_bytes(), headers=_PAGE_HEADERS, media_type=kind)

    for path in _PAGE_FILES:
        app.get(path)(page)
    app.include_router(api)
    return app
