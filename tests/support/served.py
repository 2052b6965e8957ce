"""`npu-assets serve`, started as a user would, on a free port of loopback."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import openai


class Server:
    def __init__(self, process, url):
        self.process, self.url = process, url
        self.port = int(re.search(r":(\d+)/", url)[1])

    def connect(self, api_key="unused"):
        return openai.OpenAI(base_url=self.url, api_key=api_key, max_retries=0)


@contextmanager
def serving(*arguments, key=""):
    command = [sys.executable, "-m", "npu_assets", "serve", *map(str, arguments), "--port=0"]
    env = os.environ | {"NPU_ASSETS_API_KEY": key}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next((line for line in process.stderr if line.startswith("Serving")), "")
            assert line, "The server did not start."
            yield Server(process, line.split()[-1])
        finally:
            process.terminate()
        output = process.stderr.read()
        assert "Traceback" not in output and not (key and key in output), output
