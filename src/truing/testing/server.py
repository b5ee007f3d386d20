"""An OpenAI-compatible server on loopback, whose replies and faults are given by functions."""

import json
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, Self

from truing.data.messages import Message
from truing.data.tool_calls import ToolCall


@dataclass(frozen=True)
class Response:
    """What to send in place of the script's reply. A body that is not text is sent as JSON."""

    status: int = 200
    body: Any = ""
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def error(cls, status: int, message: str, code: str | None = None, **headers: str) -> "Response":
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return cls(status, {"error": {"message": message, "code": code}}, named)


Fault = Response | Literal["drop", "hang"] | None
_IN_TURN: tuple[Fault, ...] = (
    Response.error(429, "Too many requests", retry_after_ms="10"),
    Response.error(500, "Internal error"),
    "drop",
    "hang",
)


def one_in(period: int) -> Callable[[int, Any], Fault]:
    """Fails every `period`th call: with a 429, a 500, a dropped connection and a time-out, in turn."""
    return lambda number, _: None if number % period else _IN_TURN[(number // period - 1) % len(_IN_TURN)]


class ScriptedServer:
    """Serves `script(text)` inside a `with` block, as `ScriptedModel` does. A word counts as a token.

    `fault(number, body)` may replace the answer to a call. Calls count from 1. `received` holds the headers and the
    body of every call, `answered` the bodies that the script replied to, and `busiest` the most calls at one time.
    """

    def __init__(
        self,
        script: Callable[[Any], str],
        *,
        model: str = "scripted",
        key: str | None = None,
        fault: Callable[[int, Any], Fault] = lambda *_: None,
        delay: float = 0.0,
        whole: bool = False,
        bare: bool = False,
        port: int = 0,
    ) -> None:
        """A `bare` server has no /models route and counts no tokens."""
        self.model, self.key, self.fault, self.delay, self.bare = model, key, fault, delay, bare
        self.received: list[tuple[dict[str, str], Any]] = []
        self.answered: list[Any] = []
        self.busiest = 0
        self._script, self._whole = script, whole
        self._busy = 0
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._http = _Server(("127.0.0.1", port), _Handler)
        self._http.scripted, self._http.connections = self, []
        self.port = self._http.server_port
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.address = f"{self.url}#{model}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._http.shutdown()
        self._http.server_close()
        for connection in self._http.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def respond(self, path: str, headers: dict[str, str], body: Any) -> Response | None:
        """None closes the connection without a response."""
        if path == "/v1/models" and not self.bare:
            return Response(200, {"data": [{"id": self.model}]})
        if path != "/v1/chat/completions":
            return Response(404, "Not Found")
        with self._lock:
            self.received.append((headers, body))
            number = len(self.received)
        if self.key and headers.get("authorization") != f"Bearer {self.key}":
            return Response.error(401, f"Incorrect key: {headers.get('authorization')}", "invalid_api_key")
        if body["model"] != self.model:
            return Response.error(404, f"The model `{body['model']}` does not exist", "model_not_found")
        fault = self.fault(number, body)
        if fault == "hang":
            self._closed.wait()
        return None if isinstance(fault, str) else fault or self._completion(body)

    def _completion(self, body: Any) -> Response:
        with self._lock:
            self._busy += 1
            self.busiest = max(self.busiest, self._busy)
        self._closed.wait(self.delay)
        turns = tuple(
            Message(turn["role"], turn["content"] or "", calls=tuple(map(ToolCall.of, turn.get("tool_calls", ()))))
            for turn in body["messages"]
        )
        with self._lock:
            self._busy -= 1
            try:
                written = self._script(turns if self._whole else turns[-1].content).split(" ")
            except Exception as error:
                return Response.error(500, f"The script raised {error!r} on {turns[-1].content!r:.80}")
            self.answered.append(body)
        kept = written[: body.get("max_tokens") or body.get("max_completion_tokens")]
        choice = {
            "message": Message.of_reply(" ".join(kept)).as_openai(),
            "finish_reason": "stop" if kept == written else "length",
        }
        usage = {"prompt_tokens": sum(len(turn.content.split()) for turn in turns), "completion_tokens": len(kept)}
        usage["total_tokens"] = sum(usage.values())
        return Response(200, {"model": self.model, "choices": [choice]} | ({} if self.bare else {"usage": usage}))


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    scripted: ScriptedServer
    connections: list[socket.socket]


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        self.server.connections.append(self.connection)
        with suppress(OSError, json.JSONDecodeError):  # A client may give up, or be killed, at any point.
            super().handle()

    def do_GET(self) -> None:
        self._send(None)

    def do_POST(self) -> None:
        self._send(json.loads(self.rfile.read(int(self.headers["content-length"]))))

    def log_message(self, *_: Any) -> None:
        """A test's output is no place for a log of requests."""

    def _send(self, body: Any) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.scripted.respond(self.path, headers, body)
        if response is None:
            self.close_connection = True
            return
        content = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
        self.send_response(response.status)
        sent = {"content-type": "application/json", "content-length": len(content), **response.headers}
        for name, value in sent.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)
