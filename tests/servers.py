"""Starts `exlkit serve` on loopback, for the tests that talk to a real server."""

import re
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import openai
from helpers import EXLKIT, GPTQ


@contextmanager
def serving(*flags, folder=GPTQ):
    command = [*EXLKIT, "serve", "-m", folder, "--port", "0", "-t", "1", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"(http://127\.0\.0\.1:(\d+)/v1)", log)):
                log += (line := process.stderr.readline())
                assert line, log
            access = {"base_url": found[1], "api_key": "secret", "max_retries": 0}
            with openai.OpenAI(
                **access, http_client=openai.DefaultHttpxClient(trust_env=False)
            ) as client:
                yield SimpleNamespace(
                    process=process, port=int(found[2]), log=log, client=client, access=access
                )
            process.terminate()
            assert process.wait(30) == 0 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()
