"""Serves a model to chat apps, with OpenAI's routes. Generating options become its defaults."""

import argparse
import logging
import os
import socket
from pathlib import Path

from exlkit.cli import flags
from exlkit.generation.options import Options
from exlkit.internals import requests_of
from exlkit.loading.settings import Settings
from exlkit.model import load
from exlkit.server.access import Policy, is_loopback
from exlkit.util.errors import ExlkitError
from exlkit.util.extras import import_extra
from exlkit.util.keywords import integer

EXAMPLES = """\
  exlkit serve
  exlkit serve -m OWNER/NAME@4.0bpw --port 5000 --cache-tokens 32768
  EXLKIT_API_KEY=secret exlkit serve --host 0.0.0.0"""

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", "--model", help=f"{flags.MODEL_HELP} (the starter model)")
    add("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    add(
        "--port",
        type=flags.flag_type(integer(0, 65535)),
        default=8000,
        help="0 is any free one (8000)",
    )
    add("--api-key", "--api_key", metavar="KEY", help="what clients must send (EXLKIT_API_KEY)")
    add("--no-auth", action="store_true", help="let anyone who can reach --host in, with no key")
    add(
        *("--cors-origin", "--cors_origin"),
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let web pages of this origin in; may be repeated",
    )
    add(
        *("--max-queue", "--max_queue"),
        type=flags.flag_type(integer(1)),
        default=Policy().max_queue,
        metavar="N",
        help="most sequences running or waiting (%(default)s)",
    )
    flags.add_config(parser)
    flags.add_keywords(parser, "generating", Options, skip=["tools"])
    flags.add_keywords(parser, "loading", Settings)


def run(arguments: argparse.Namespace) -> int:
    values = flags.chosen_values(arguments)
    settings, options = flags.pick(values, Settings), flags.pick(values, Options)
    policy = _policy(arguments)
    for package in ("fastapi", "uvicorn"):
        import_extra(package, "exlkit serve", '".[server]"')
    from exlkit.server.app import Service
    from exlkit.server.runner import serve

    # The port is claimed first, so that a busy one is reported before a long load.
    with (
        _listen(arguments.host, arguments.port) as listener,
        load(values.get("model"), **settings) as model,
    ):
        requests_of(model).options(options)
        if model.info.chat_template is None:
            _log.warning("This model has no chat template, so only /v1/completions will work.")
        given = values.get("model") or model.info.path
        name = Path(given).resolve().name if Path(given).is_dir() else given
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        _log.info("Serving %s at http://%s:%d/v1", name, address, port)
        serve(Service(model, name, policy, options), listener)
    return 0


def _policy(arguments: argparse.Namespace) -> Policy:
    key = (
        os.environ.get("EXLKIT_API_KEY") or None if arguments.api_key is None else arguments.api_key
    )
    if key is not None and not key.strip():
        raise ExlkitError("The API key is empty. Give a real one, or leave it out.")
    if not is_loopback(arguments.host) and key is None and not arguments.no_auth:
        raise ExlkitError(
            f"--host {arguments.host} lets other machines in. Add --api-key KEY, or --no-auth if "
            "all of them are trusted."
        )
    return Policy(
        is_loopback=is_loopback(arguments.host),
        api_key=key and key.strip(),
        origins=[origin.rstrip("/") for origin in arguments.cors_origin],
        max_queue=arguments.max_queue,
    )


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise ExlkitError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token leaves at once
    return listener
