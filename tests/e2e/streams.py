"""Streams that a test reads at its own pace, while it disturbs the server."""

import json
from contextlib import closing
from http.client import HTTPConnection

from harness import TIMEOUT

LETTERS = {str(byte): 100 for byte in b"abcdefghijklmnopqrstuvwxyz"}
LONG = {"prompt": "Once", "max_tokens": 400, "temperature": 1, "seed": 3, "logit_bias": LETTERS}


class Stream:
    """A request that the server has accepted."""

    def __init__(self, server, fields):
        route = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
        headers = {"Authorization": f"Bearer {server.api_key}"} if server.api_key else {}
        self.connection = HTTPConnection("127.0.0.1", server.port, timeout=TIMEOUT)
        self.connection.request("POST", route, json.dumps(fields | {"stream": True}), headers)
        self.response = self.connection.getresponse()
        assert self.response.status == 200, self.response.read()
        self.texts, self.reasons = {}, {}
        self.is_over = False

    def read(self):
        """Takes one event. False at the stream's proper end."""
        for line in self.response:
            if line.startswith(b"data: [DONE]"):
                self.is_over = True
                return False
            if line.startswith(b"data: "):
                event = json.loads(line[6:])
                assert "error" not in event, event
                for choice in event["choices"]:
                    text = choice.get("text") or choice.get("delta", {}).get("content") or ""
                    self.texts[choice["index"]] = self.texts.get(choice["index"], "") + text
                    self.reasons[choice["index"]] = choice["finish_reason"]
                return True
        raise AssertionError("the stream was cut off")

    def begin(self):
        """Returns once text has come, and so a decode worker has the request."""
        while not any(self.texts.values()):
            assert self.read()
        return self

    def finish(self):
        """Each choice's text, and why it ended."""
        with closing(self):
            while not self.is_over:
                self.read()
        return [(self.texts[index], self.reasons[index]) for index in sorted(self.texts)]

    def close(self):
        self.response.close()
        self.connection.close()


def reply_to(server, fields):
    return Stream(server, fields).finish()
