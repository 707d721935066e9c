"""The Python process behind one stand-in session. Reads code and writes results, as JSON lines."""

import ast
import base64
import contextlib
import io
import json
import os
import re
import signal
import sys
import traceback
import types


def evaluate(code, names):
    """The last expression's value by MIME type. Like Glue, it knows only the plot magics."""
    plot = re.search(r"^%(matplot|plotly) +(\w+)\s*\Z", code, re.MULTILINE)
    module = ast.parse(code[: plot.start()] if plot else code, "<statement>")
    last = module.body.pop() if module.body and isinstance(module.body[-1], ast.Expr) else None
    exec(compile(module, "<statement>", "exec"), names)
    value = last and eval(compile(ast.Expression(last.value), "<statement>", "eval"), names)
    if plot and plot[1] == "plotly":
        return {"application/vnd.plotly.v1+json": json.loads(names[plot[2]].to_json())}
    if plot:
        image = io.BytesIO()
        names[plot[2]].savefig(image, format="png")
        return {"image/png": base64.b64encode(image.getvalue()).decode(), "text/plain": "<Figure>"}
    if value is None:
        return {}
    html = {"text/html": value._repr_html_()} if hasattr(value, "_repr_html_") else {}
    return {"text/plain": repr(value), **html}


def run(code, names, announce):
    stdout, stderr, result = io.StringIO(), io.StringIO(), {"value": {}, "error": None}
    try:
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                announce()
                result["value"] = evaluate(code, names)
            finally:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
    except BaseException as error:
        result["error"] = {
            "name": type(error).__name__,
            "value": str(error),
            "traceback": traceback.format_exception(error),
        }
    return result | {"stdout": stdout.getvalue(), "stderr": stderr.getvalue()}


def serve():
    requests, results = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    for line in requests:
        result = run(json.loads(line), vars(main), lambda: results.write("running\n"))
        results.write(json.dumps(result) + "\n")


if __name__ == "__main__":
    serve()
