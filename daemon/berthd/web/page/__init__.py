"""Serves the status page, whose static files read the API. They hold no data, so they need no right."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web
from xxhash import xxh64_hexdigest

from berthd.actors.hub import Hub
from berthd.web.common import Right, Route, error_reply

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def page_routes(hub: Hub) -> list[Route]:
    contents = {
        file.name: file.read_bytes() for file in files(__name__).iterdir() if PurePath(file.name).suffix in _TYPES
    }

    async def serve(request: web.Request) -> web.Response:
        name = request.match_info.get("file", "index.html")
        if name not in contents:
            return error_reply(404, "the page has no such file")
        headers = _HEADERS | {"ETag": f'"{xxh64_hexdigest(contents[name])}"'}
        if request.headers.get("If-None-Match") == headers["ETag"]:
            return web.Response(status=304, headers=headers)
        content_type = _TYPES[PurePath(name).suffix]
        return web.Response(body=contents[name], headers=headers, content_type=content_type, charset="utf-8")

    return [
        Route("GET", "/", serve, Right.NONE, "The status page.", "text/html"),
        Route("GET", "/page/{file}", serve, Right.NONE, "The page's scripts and styles.", "*/*"),
    ]
