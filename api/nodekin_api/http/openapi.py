"""Derives the OpenAPI document from the routes, with the schemas that their decoders enforce."""

import inspect
from http import HTTPStatus
from typing import Any, get_args

import msgspec

from nodekin_api.http.errors import STATUS_BY_CODE, Error
from nodekin_api.http.route import JSON_MEDIA_TYPE, STREAM_MEDIA_TYPE, TIMEOUT_HEADER, Route
from nodekin_api.http.validation import MAX_TIMEOUT_SECONDS
from nodekin_protos.wire import AFTER_POSITION, FRESH_POSITION, REQUEST_ID
from nodekin_server.codec.replies import VERSION
from nodekin_server.rpc.auth import Role
from nodekin_server.rpc.dispatcher import get_required_role

_ERROR_STATUSES = sorted(
    {
        *STATUS_BY_CODE.values(),
        HTTPStatus.CONTENT_TOO_LARGE,
        HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
        HTTPStatus.INTERNAL_SERVER_ERROR,
    }
)
_POSITION_SCHEMA = {"type": "integer", "minimum": 0}
_HEADERS: dict[str, tuple[str, dict[str, Any]]] = {
    TIMEOUT_HEADER: (
        "The limit in seconds for the request.",
        {"type": "number", "exclusiveMinimum": 0, "maximum": MAX_TIMEOUT_SECONDS},
    ),
    REQUEST_ID: ("The id of the request in the server's log.", {"type": "string"}),
    AFTER_POSITION: ("Makes a replica first apply the write with this position.", _POSITION_SCHEMA),
    FRESH_POSITION: ("Makes a replica first refresh its embeddings up to this position.", _POSITION_SCHEMA),
}


def build_openapi_document(routes: list[Route]) -> dict[str, Any]:
    """Returns the OpenAPI 3.1 document of `routes`."""
    types = list(
        {Error, *filter(None, (route.body_type for route in routes)), *map(_get_result_type, routes)}
    )
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    reference_by_type = dict(zip(types, references))
    return {
        "openapi": "3.1.0",
        "info": {"title": "nodekin", "version": VERSION},
        "security": [{"apiKey": []}, {}],  # a server without keys needs none
        "paths": {
            route.path: {route.http_method.lower(): _describe_operation(route, reference_by_type)}
            for route in routes
        },
        "components": {
            "schemas": dict(sorted(schemas.items())),
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
            "parameters": {
                name: {"name": name, "in": "header", "description": description, "schema": schema}
                for name, (description, schema) in _HEADERS.items()
            },
            "responses": {
                "Error": {
                    "description": "The request failed.",
                    "content": {JSON_MEDIA_TYPE: {"schema": reference_by_type[Error]}},
                }
            },
        },
    }


def _get_result_type(route: Route) -> Any:
    """Returns the type of the response, or that of each line of a stream."""
    annotation = route.function.__annotations__["return"]
    return get_args(annotation)[0] if route.is_stream else annotation


def _describe_operation(route: Route, reference_by_type: dict[Any, Any]) -> dict[str, Any]:
    role = get_required_role(route.rpc_name)
    header_names = _HEADERS if role == Role.READ else (TIMEOUT_HEADER, REQUEST_ID)
    media_type = STREAM_MEDIA_TYPE if route.is_stream else JSON_MEDIA_TYPE
    content = {media_type: {"schema": reference_by_type[_get_result_type(route)]}}
    operation = {
        "operationId": route.function.__name__,
        "summary": inspect.getdoc(route.function),
        "description": f"If the server has API keys, this requires the `{role.name.lower()}` role.",
        "tags": [role.name.lower()],
        "parameters": [{"$ref": f"#/components/parameters/{name}"} for name in header_names],
        "responses": {
            "200": {"description": "The request succeeded.", "content": content},
            **{str(status.value): {"$ref": "#/components/responses/Error"} for status in _ERROR_STATUSES},
        },
    }
    if route.body_type:  # required, because a generated client otherwise omits the content type
        body_content = {JSON_MEDIA_TYPE: {"schema": reference_by_type[route.body_type]}}
        operation["requestBody"] = {"required": True, "content": body_content}
    return operation
