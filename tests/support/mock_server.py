"""An OpenAI-compatible server on loopback, whose replies a test chooses."""

import base64
import email
import json
import math
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DROP = object()  # as a reply: close the connection without one


@dataclass
class Asked:
    path: str
    headers: dict
    body: dict

    @property
    def parts(self):
        content = self.body["messages"][-1]["content"]
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @property
    def text(self):
        return "".join(part.get("text", "") for part in self.parts)

    @property
    def files(self):
        files = []
        for part in self.parts:
            if part["type"] == "input_audio":
                files.append(base64.b64decode(part["input_audio"]["data"]))
            elif part["type"] != "text":
                files.append(base64.b64decode(part[part["type"]]["url"].partition(",")[2]))
        return files


def completion(text, *steps, finish_reason="stop", **message):
    """Each step gives tokens' probabilities, the generated token first."""
    choice = {"message": {"content": text, **message}, "finish_reason": finish_reason}
    if steps:
        content = []
        for step in steps:
            tokens = [{"token": token, "logprob": math.log(p)} for token, p in step.items()]
            content.append({**tokens[0], "top_logprobs": tokens})
        choice["logprobs"] = {"content": content}
    usage = {"prompt_tokens": 10, "completion_tokens": 2}
    usage["prompt_tokens_details"] = {"cached_tokens": 4}
    return 200, {"choices": [choice], "usage": usage}


def error(status, message="no", **headers):
    return status, {"error": {"message": message}}, headers


def echo(asked):
    return completion(asked.text.upper())


class MockServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, reply=echo, key=None, models=("org/served", "./served")):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply = reply
        self.key = key
        self.models = models
        self.asked = []
        self.open = 0
        self.most_open = 0
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def texts(self):
        return [asked.text for asked in self.asked]

    def handle_error(self, request, client_address):
        """A client that has gone is no news."""

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(*(self._denial() or (200, {"data": [{"id": n} for n in self.server.models]})))

    def do_POST(self):
        server = self.server
        asked = Asked(self.path, {k.lower(): v for k, v in self.headers.items()}, self._body())
        with server.lock:
            server.asked.append(asked)
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        reply = self._denial() or server.reply(asked)
        with server.lock:
            server.open -= 1
        if reply is not DROP:
            self._send(*reply)

    def log_message(self, *arguments):
        pass

    def _denial(self):
        given = self.headers["Authorization"]
        if self.server.key and given != f"Bearer {self.server.key}":
            return error(401, f"wrong key: {given}")
        return None

    def _body(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        kind = self.headers["Content-Type"]
        if not kind.startswith("multipart"):
            return json.loads(data)
        form = email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + data)
        return {
            part.get_param("name", header="content-disposition"): part.get_payload(decode=True)
            for part in form.get_payload()
        }

    def _send(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        for name, value in (headers or {}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(data)
