"""Drives headless Chromium through its DevTools protocol, over a pipe."""

import base64
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


class Page:
    """One tab. `problems` collects its console messages, exceptions and requests for anything but the file."""

    def __init__(self, commands: BinaryIO, replies: BinaryIO) -> None:
        self.problems: list[str] = []
        self._commands, self._replies = commands, replies
        self._unread = b""
        self._calls = 0
        self._loaded = False
        self._session: dict[str, str] = {}
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def _receive(self) -> Any:
        while b"\0" not in self._unread:
            chunk = self._replies.read(1 << 20)
            if not chunk:
                raise RuntimeError("Chromium has ended")
            self._unread += chunk
        text, self._unread = self._unread.split(b"\0", 1)
        message = json.loads(text)
        event, details = message.get("method"), message.get("params")
        self._loaded |= event == "Page.loadEventFired"
        fetches = event == "Network.requestWillBeSent" and details["type"] != "Document"
        if fetches or event in ("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded"):
            self.problems.append(f"{event}: {details}")
        return message

    def call(self, method: str, **parameters: Any) -> Any:
        self._calls += 1
        command = {"id": self._calls, "method": method, "params": parameters, **self._session}
        self._commands.write(json.dumps(command).encode() + b"\0")
        while (message := self._receive()).get("id") != self._calls:
            pass
        if "error" in message:
            raise RuntimeError(f"{method}: {message['error']}")
        return message["result"]

    def evaluate(self, expression: str) -> Any:
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        if "exceptionDetails" in reply:
            raise RuntimeError(f"{expression}: {reply['exceptionDetails']}")
        return reply["result"].get("value")

    def open(self, path: Path, width: int = 1200, scheme: str = "light", scale: float = 1) -> None:
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=1400, deviceScaleFactor=scale, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.call("Emulation.setScrollbarsHidden", hidden=True)
        self._loaded = False
        self.call("Page.navigate", url=path.resolve().as_uri())
        while not self._loaded:
            self._receive()

    def box(self, selector: str) -> dict[str, float]:
        box = self.evaluate(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")
        return {key: box[key] for key in ("x", "y", "width", "height")}

    def screenshot(self, path: Path, selector: str = "html") -> None:
        self.evaluate("new Promise(requestAnimationFrame)")
        reply = self.call("Page.captureScreenshot", clip=self.box(selector) | {"scale": 1}, captureBeyondViewport=True)
        path.write_bytes(base64.b64decode(reply["data"]))


@contextmanager
def chromium() -> Iterator[Page]:
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        raise SystemExit("This needs Chromium. On Debian: apt-get install chromium")
    (their_input, commands), (replies, their_output) = os.pipe(), os.pipe()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        # It reads commands from descriptor 3 and answers on 4. Its sandbox does not start as root, as CI often runs.
        flags = ["--headless", "--remote-debugging-pipe", "--disable-gpu", "--disable-dev-shm-usage"]
        flags += ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={profile}"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags]
        with subprocess.Popen(command, stdin=their_input, stdout=their_output):
            os.close(their_input)
            os.close(their_output)
            # It ends when the pipes close.
            with open(commands, "wb", buffering=0) as writer, open(replies, "rb", buffering=0) as reader:
                yield Page(writer, reader)
