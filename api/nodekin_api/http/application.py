"""Assembles the ASGI application of the HTTP port: the routes, the OpenAPI document and the console."""

from functools import partial
from importlib.resources import files
from typing import Any

import msgspec
from grpc import StatusCode
from litestar import HttpMethod, Request, Response, route
from litestar.config.cors import CORSConfig
from litestar.exceptions import HTTPException, MethodNotAllowedException, NotFoundException
from litestar.handlers import HTTPRouteHandler
from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp

from nodekin import PermissionDeniedError
from nodekin_api.http.endpoint import Endpoint, RequestLimit
from nodekin_api.http.errors import Error, build_error_response
from nodekin_api.http.kserve import KSERVE_ROUTES
from nodekin_api.http.openapi import build_openapi_document
from nodekin_api.http.options import HttpOptions
from nodekin_api.http.route import JSON_MEDIA_TYPE
from nodekin_api.http.routes import ROUTES
from nodekin_api.http.validation import is_allowed_host
from nodekin_graph.errors import quote_value
from nodekin_protos.wire import REQUEST_ID
from nodekin_server.rpc.gateway import Gateway
from nodekin_server.rpc.http_server import create_application

# Trusted Types also make the browser reject any assignment of a string to `innerHTML`.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_CONSOLE_FILES = {  # the name and the media type of each path's file
    "/": ("index.html", "text/html"),
    "/console.css": ("console.css", "text/css"),
    "/console.js": ("console.js", "text/javascript"),
    "/filters.js": ("filters.js", "text/javascript"),
    "/views.js": ("views.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_FILE_HEADERS = {
    "content-security-policy": CONTENT_SECURITY_POLICY,
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # so that an upgrade does not mix old and new files
}


def create_api_application(options: HttpOptions, gateway: Gateway) -> ASGIApp:
    """Returns the application of a server's HTTP port."""
    limit = RequestLimit(gateway.max_calls)
    handlers = [
        _create_handler(each.path, [each.http_method], Endpoint(each, gateway, limit, options.max_body_bytes))
        for each in (*ROUTES, *KSERVE_ROUTES)
    ]
    document = msgspec.json.encode(build_openapi_document(ROUTES))
    handlers.append(_create_file_handler("/openapi.json", document, JSON_MEDIA_TYPE))
    for path, (name, media_type) in _CONSOLE_FILES.items():
        content = files(__package__).joinpath("static", name).read_bytes()
        handlers.append(_create_file_handler(path, content, media_type))
    application = create_application(
        handlers,
        cors_config=_create_cors_config(options) if options.cors_origins else None,
        exception_handlers=dict.fromkeys(
            (NotFoundException, MethodNotAllowedException), _handle_routing_error
        ),
    )
    if gateway.auth.keys or gateway.auth.cert:  # a rebinding page has no key, and fails the TLS handshake
        return application
    return partial(_check_host, application, options.allowed_hosts)


def _create_handler(path: str, http_methods: list[Any], application: Any) -> HTTPRouteHandler:
    async def get_application() -> ASGIApp:
        return application  # type: ignore[no-any-return]

    return route(path, http_method=http_methods)(get_application)


def _create_file_handler(path: str, content: bytes, media_type: str) -> HTTPRouteHandler:
    response = ASGIResponse(body=content, media_type=media_type, headers=_FILE_HEADERS)
    return _create_handler(path, [HttpMethod.GET, HttpMethod.HEAD], response)


def _create_cors_config(options: HttpOptions) -> CORSConfig:
    return CORSConfig(
        allow_origins=list(options.cors_origins),
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=[REQUEST_ID, "retry-after"],
    )


def _handle_routing_error(request: Request[Any, Any, Any], error: HTTPException) -> Response[Error]:
    code = StatusCode.NOT_FOUND if isinstance(error, NotFoundException) else StatusCode.UNIMPLEMENTED
    message = f"no route for {request.method} {quote_value(request.scope['path'])}; see /openapi.json"
    return Response(Error(message, code.name), status_code=error.status_code, headers=error.headers)


async def _check_host(
    application: ASGIApp, allowed_hosts: frozenset[str], scope: Any, receive: Any, send: Any
) -> None:
    authority = dict(scope["headers"]).get(b"host", b"").decode("latin-1")
    if not is_allowed_host(authority, allowed_hosts):
        error = PermissionDeniedError(
            f"the Host header is {quote_value(authority)}, but a server without API keys accepts only "
            "localhost and IP addresses; add the name with --http-allowed-host, or set keys"
        )
        application = build_error_response(error, {})
    await application(scope, receive, send)
