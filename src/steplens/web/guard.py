"""Checks each request's token or host, and adds security headers to each response."""

import ipaddress
import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Plotly sets styles inline. Scripts, which are what could do harm, come only from our files.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; "
    "img-src 'self' data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_HOST = re.compile(r"\[?(?P<name>[^\[\]]+?)\]?(:[0-9]+)?")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Guard:
    """ASGI middleware. If there is a token, a request needs only that.

    Without one, the Host header must name this machine: otherwise any web page could point a name
    of its own here and read the responses.
    """

    app: ASGIApp
    token: str | None
    allowed_hosts: tuple[str, ...]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope)
        # Cookies ignore ports, and one machine may run several servers.
        cookie = f"steplens_{(scope.get('server') or ('', 0))[1]}"
        is_in_url = self._is_token(request.query_params.get("token"))

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if is_in_url:
                    headers.append(
                        "set-cookie", f"{cookie}={self.token}; HttpOnly; SameSite=Strict; Path=/"
                    )
            await send(message)

        rejection = None if is_in_url else self._rejection(request, cookie)
        return await (rejection or self.app)(scope, receive, with_headers)

    def _is_token(self, candidate: str | None) -> bool:
        return bool(
            self.token
            and candidate
            and secrets.compare_digest(candidate.encode(errors="replace"), self.token.encode())
        )

    def _rejection(self, request: Request, cookie: str) -> Response | None:
        if self.token:
            bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
            if self._is_token(bearer) or self._is_token(request.cookies.get(cookie)):
                return None
            return JSONResponse(
                {"error": "the token is missing or wrong; open the link that serve printed"},
                401,
            )
        match = _HOST.fullmatch(request.headers.get("host", "").lower())
        if match and (is_loopback(match["name"]) or match["name"] in self.allowed_hosts):
            return None
        return JSONResponse(
            {"error": "this host name is not allowed; behind a proxy, pass it with --allow-host"},
            403,
        )
