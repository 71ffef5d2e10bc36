"""Serves a model to chat apps, with OpenAI's routes. Generating options become its defaults."""

import argparse
import logging
import os
import socket
import sys
from pathlib import Path

from exlkit.cli import flags, prompts
from exlkit.generation.options import Options
from exlkit.loading.settings import Settings
from exlkit.model import load
from exlkit.server.access import AccessPolicy, host_name, is_loopback
from exlkit.util.errors import ExlkitError
from exlkit.util.extras import import_extra
from exlkit.util.keywords import integer

EXAMPLES = """\
  exlkit serve
  exlkit serve -m OWNER/NAME@4.0bpw --port 5000 --cache-tokens 32768
  EXLKIT_API_KEY=secret exlkit serve --host 0.0.0.0"""

# The engine takes the GIL back many times for each token. While another thread is busy with a large
# request, it waits this long each time, where Python's default is 0.005.
_GIL_SWITCH_SECONDS = 0.001

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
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
        "--cors-origin",
        "--cors_origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let web pages of this origin in; may be repeated",
    )
    add(
        "--allowed-host",
        "--allowed_host",
        type=_host_name,
        action="append",
        default=[],
        metavar="NAME",
        help="also answer to this name in the Host header, such as a proxy's; may be repeated",
    )
    add(
        "--max-queue",
        "--max_queue",
        type=flags.flag_type(integer(1)),
        default=128,
        metavar="N",
        help="most sequences running or waiting (%(default)s)",
    )
    add(
        "--ignore-unknown-fields",
        "--ignore_unknown_fields",
        action="store_true",
        help="drop the fields of other servers, such as their samplers, instead of refusing them",
    )
    prompts.add_arguments(parser, can_be_raw=False)


def run(arguments: argparse.Namespace) -> int:
    values = flags.chosen_values(arguments)
    settings = flags.pick(values, Settings)
    defaults = flags.pick(values, Options)
    policy = _access_policy(arguments)
    if values.get("raw"):
        _log.warning(
            "raw has no effect on the server. Clients send raw text to /v1/completions, and "
            "messages to /v1/chat/completions."
        )
    for package in ("fastapi", "prometheus_client", "uvicorn"):
        import_extra(package, "exlkit serve", '".[server]"')
    from exlkit.server.runner import Server
    from exlkit.server.service import Service

    # The port is claimed first, so that a busy one is reported before a long load.
    with (
        _listen(arguments.host, arguments.port) as listener,
        load(values.get("model"), **settings) as model,
    ):
        if model.info.chat_template is None:
            _log.warning("This model has no chat template, so only /v1/completions will work.")
        prompts.warn_if_thinking_is_fixed(model, defaults)
        name = _served_name(values.get("model") or model.info.path)
        service = Service(
            model,
            name,
            defaults=defaults,
            max_queue=arguments.max_queue,
            system=values.get("system"),
            ignores_unknown_fields=arguments.ignore_unknown_fields,
        )
        _log.info("Serving %s at %s", name, _base_url(listener))
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)
        Server(service, policy).run([listener])
    return 0


def _served_name(model: str) -> str:
    """Return a folder's own name, or a hub name as it is."""
    return Path(model).resolve().name if Path(model).is_dir() else model


def _base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    return f"http://{address}:{port}/v1"


def _access_policy(arguments: argparse.Namespace) -> AccessPolicy:
    api_key = _api_key(arguments)
    if not is_loopback(arguments.host) and api_key is None and not arguments.no_auth:
        raise ExlkitError(
            f"--host {arguments.host} lets other machines in. Add --api-key KEY, or --no-auth if "
            "all of them are trusted."
        )
    return AccessPolicy(
        is_loopback=is_loopback(arguments.host),
        api_key=api_key,
        hosts=arguments.allowed_host,
        origins=[origin.rstrip("/") for origin in arguments.cors_origin],
    )


def _host_name(text: str) -> str:
    """Read the value of --allowed-host. A port is dropped, since only names are compared."""
    name = host_name(text)
    if not name or ("*" in name and name != "*"):
        raise argparse.ArgumentTypeError(f"{text!r} should be a name such as llm.example.org, or *")
    return name


def _api_key(arguments: argparse.Namespace) -> str | None:
    """Return the key from the flag, or else from the environment, where empty means unset."""
    api_key: str | None = arguments.api_key
    if api_key is None:
        api_key = os.environ.get("EXLKIT_API_KEY")
        if not api_key:
            return None
    if not api_key.strip():
        raise ExlkitError("The API key is empty. Give a real one, or leave it out.")
    return api_key.strip()


def _listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens on this address."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise ExlkitError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token leaves at once
    return listener
