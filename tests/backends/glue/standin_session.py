"""One session of the stand-in: its state, and its statements run in a real Python process."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

OPEN = ("WAITING", "RUNNING", "CANCELLING")


class StandInSession:
    def __init__(self, request, folder, ready_at, store, shape):
        self.request = request
        self.tags = dict(request.get("Tags", {}))
        self.statements = []
        self.shape = shape  # "s3" and "inline" are Ray's replies, "livy" is Spark's
        self.next_result = None  # replaces the next statement's State and Output
        self.error_message = None
        self._created = time.time()
        self._ready_at = ready_at
        self._ended_as = None
        self._folder = folder
        self._store = store
        self._waiting = queue.SimpleQueue()
        self._process = None
        self._lock = threading.RLock()

    @property
    def status(self):
        return self._ended_as or ("READY" if time.time() >= self._ready_at else "PROVISIONING")

    def describe(self):
        hidden = ("Tags", "RequestOrigin", "Timeout")
        fields = {name: value for name, value in self.request.items() if name not in hidden}
        reason = {"ErrorMessage": self.error_message} if self.error_message else {}
        return {**fields, **reason, "Status": self.status, "CreatedOn": self._created}

    def run(self, code):
        with self._lock:
            if self._process is None:
                self._start_process()
            statement = {"Id": len(self.statements), "Code": code, "State": "WAITING"}
            self.statements.append(statement)
            self._waiting.put(statement)
        return statement["Id"]

    def cancel(self, statement):
        with self._lock:
            if statement["State"] == "RUNNING":
                self._process.send_signal(signal.SIGINT)
            statement["State"] = "CANCELLING"

    def end(self, status, reason=None):
        with self._lock:
            if self._ended_as:
                return
            self._ended_as, self.error_message = status, reason
            self._waiting.put(None)
            if self._process and self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)

    def _start_process(self):
        arguments = self.request.get("DefaultArguments", {})
        environment = {name.removeprefix("--"): value for name, value in arguments.items()}
        self._process = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("interpreter.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self._folder,
            env={"PATH": os.environ["PATH"], "MPLBACKEND": "agg", **environment},
            start_new_session=True,
        )
        threading.Thread(target=self._work, daemon=True).start()

    def _work(self):
        with contextlib.suppress(BrokenPipeError), self._process as process:
            for statement in iter(self._waiting.get, None):
                print(json.dumps(statement["Code"]), file=process.stdin, flush=True)
                process.stdout.readline()
                with self._lock:
                    if statement["State"] == "CANCELLING":
                        process.send_signal(signal.SIGINT)
                    else:
                        statement["State"] = "RUNNING"
                line = process.stdout.readline()
                if not line:
                    self.end("FAILED", "The driver process exited")
                    return
                ended = self._ended(statement, json.loads(line))
                with self._lock:
                    cancelled = statement["State"] == "CANCELLING"
                    statement.update({"State": "CANCELLED"} if cancelled else ended)

    def _ended(self, statement, result):
        if self.next_result:
            forced, self.next_result = self.next_result, None
            return forced
        if self.shape == "livy":
            return {"Output": _livy_output(result), "State": "AVAILABLE"}
        error, value = result["error"], result["value"]
        data = {"StdOut": result["stdout"], "StdErr": result["stderr"]}
        if error or self.shape == "s3":
            data["Result"] = "".join(error["traceback"]) if error else json.dumps(value)
            prefix = f"{self.request['Id']}/{statement['Id']}"
            data = {name: self._store(f"{prefix}/{name}", text) for name, text in data.items()}
            data["MimeType"] = "text/plain" if error else "text/uri-list"
        elif "image/png" in value:
            data |= {"Result": value["image/png"], "MimeType": "image/png;base64"}
        else:
            data |= {"Result": value.get("text/plain", ""), "MimeType": "text/plain"}
        return {"Output": {"Data": data}, "State": "FAILED" if error else "COMPLETED"}


def _livy_output(result):
    if error := result["error"]:
        return {
            "Status": "error",
            "ErrorName": error["name"],
            "ErrorValue": error["value"],
            "Traceback": error["traceback"],
        }
    text = result["stdout"] + result["stderr"] + result["value"].get("text/plain", "")
    return {"Status": "ok", "Data": {"TextPlain": text.rstrip("\n")}}
