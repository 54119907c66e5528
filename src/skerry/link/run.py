"""The GLOBAL_* variables, the token and SKERRY_JOIN: where the run is, and who this island is in it."""

import ipaddress
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from skerry.errors import SetupError
from skerry.link import invitation, tokens
from skerry.protocol.rules import Timeouts
from skerry.protocol.state import MAX_ISLANDS
from skerry.text import tidy
from skerry.units import parse_rate

MAX_NAME = 128
LEAST_RATE = 20e3

_GLOBALS = ("GLOBAL_ADDR", "GLOBAL_PORT", "GLOBAL_WORLD_SIZE", "GLOBAL_RANK", "GLOBAL_UNIQUE_ID")


@dataclass(frozen=True)
class Run:
    """How to reach a run of several islands."""

    host: str
    port: int
    size: int | None = None
    """Islands to wait for at the start. Only the island that starts the run must know it."""
    index: int | None = None
    name: str | None = None
    listen_port: int | None = None
    """SKERRY_PORT: where an island other than island 0 accepts connections. Any free port if unset."""
    token: str = field(default="", repr=False)
    title: str = ""
    """SKERRY_RUN: the name of the experiment."""
    max_rate: float = 0.0
    """SKERRY_MAX_RATE, in bits a second."""

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Judged from the text alone: a host's own name may resolve to loopback on that host only."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_service_link(value: str) -> bool:
    """Whether a NAME_PORT variable is what Kubernetes puts in every pod when a Service is called NAME."""
    return bool(re.fullmatch(r"(tcp|udp|sctp)://([0-9.]+|\[[0-9a-f:]+\]):[0-9]+", value))


def expand_join(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables, with SKERRY_JOIN replaced by those that it stands for."""
    code = _text(environ, "SKERRY_JOIN")
    meant = {name: value for name, value in (invitation.decode(code) if code else {}).items() if value}
    for name, value in meant.items():
        if (given := _text(environ, name)) not in ("", value, f"[{value}]") and not is_service_link(given):
            raise SetupError(f"SKERRY_JOIN and {name} name different runs. Unset one of them.")
    return {**environ, **meant, "SKERRY_JOIN": ""}


def read_run(environ: Mapping[str, str], *, need_token: bool = True) -> Run | None:
    """The run that the variables describe, or None for a lone island."""
    environ = expand_join(environ)
    # Beside GLOBAL_ADDR, a wrong GLOBAL_PORT is worth its error, whoever set it.
    unmeant = ("SKERRY_PORT",) if _text(environ, "GLOBAL_ADDR") else ("SKERRY_PORT", "GLOBAL_PORT")
    environ = {**environ, **{name: "" for name in unmeant if is_service_link(_text(environ, name))}}
    values = {name: _text(environ, name) for name in _GLOBALS}
    size = _integer(environ, "GLOBAL_WORLD_SIZE", 1, MAX_ISLANDS)
    index = _integer(environ, "GLOBAL_RANK", 0, 2**20)
    port = _integer(environ, "GLOBAL_PORT", 1, 65535)
    if size is not None and index is not None and index >= size:
        raise SetupError(
            f"GLOBAL_RANK is {index}, but GLOBAL_WORLD_SIZE={size} allows only 0 to {size - 1}. "
            "To join a running job as an extra island, leave GLOBAL_RANK unset."
        )
    missing = [name for name in ("GLOBAL_ADDR", "GLOBAL_PORT") if not values[name]]
    if len(missing) == 2 and size in (None, 1) and not index:
        return None
    if index == 0 and size is None:
        missing.append("GLOBAL_WORLD_SIZE")
    if missing or port is None:
        given = ", ".join(name for name in _GLOBALS if values[name])
        raise SetupError(
            f"{' and '.join(missing)} must be set too (found only {given}). Every island needs GLOBAL_ADDR "
            "and GLOBAL_PORT, where island 0 listens; island 0 also needs GLOBAL_WORLD_SIZE."
        )
    host, name = _host(values["GLOBAL_ADDR"]), values["GLOBAL_UNIQUE_ID"]
    for variable in ("GLOBAL_UNIQUE_ID", "SKERRY_RUN"):
        if len(text := _text(environ, variable)) > MAX_NAME or not text.isprintable():
            raise SetupError(f"{variable} must be at most {MAX_NAME} printable characters.")
    token = _token(environ, host) if need_token else ""
    listen_port = _integer(environ, "SKERRY_PORT", 1, 65535)
    title, max_rate = _text(environ, "SKERRY_RUN"), _max_rate(_text(environ, "SKERRY_MAX_RATE"))
    return Run(host, port, size, index, name or None, listen_port, token, title, max_rate)


def run_code(environ: Mapping[str, str]) -> str:
    """The invitation to the run that the variables name, if any. It never holds the user's own secret."""
    if (run := read_run(environ)) is None:
        return ""
    given = _text(expand_join(environ), "SKERRY_TOKEN")
    return invitation.encode(run.host, run.port, given, run.title)


def read_timeouts(environ: Mapping[str, str]) -> Timeouts:
    timeouts = Timeouts()
    for name in ("start", "stop"):
        if text := environ.get(variable := f"SKERRY_{name.upper()}_TIMEOUT", "").strip():
            try:
                seconds = float(text)
            except ValueError:
                seconds = math.nan
            if not 0 < seconds < math.inf:
                raise SetupError(f"{variable} is {text!r}. Give a number of seconds.")
            timeouts = replace(timeouts, **{name: seconds})
    return timeouts


def _text(environ: Mapping[str, str], name: str) -> str:
    return tidy(environ.get(name, ""))


def _integer(environ: Mapping[str, str], name: str, low: int, high: int) -> int | None:
    text = _text(environ, name)
    if not text:
        return None
    if not re.fullmatch(r"[0-9]{1,9}", text) or not low <= int(text) <= high:
        raise SetupError(f"{name} is {text!r}. It must be a whole number from {low} to {high}.")
    return int(text)


def _max_rate(text: str) -> float:
    if 0 < (rate := parse_rate(text, "SKERRY_MAX_RATE") if text else 0.0) < LEAST_RATE:
        raise SetupError(f"SKERRY_MAX_RATE is {text!r}. Give 20kbit or more: signs of life alone need some.")
    return rate


def _host(text: str) -> str:
    if re.search(rf"{invitation.PREFIX}\w{{64}}", text):
        raise SetupError("The run's address is a code from `skerry invite`. Put that in SKERRY_JOIN.")
    try:
        return str(ipaddress.ip_address(text.removeprefix("[").removesuffix("]")))
    except ValueError:
        if re.fullmatch(r"\w[\w.-]{0,252}", text):
            return text
    raise SetupError(
        f"GLOBAL_ADDR is {text!r}. Give a bare host name or IP address; the port goes in GLOBAL_PORT."
    )


def _token(environ: Mapping[str, str], host: str) -> str:
    if token := _text(environ, "SKERRY_TOKEN"):
        return tokens.check_strength(token)
    if not is_loopback(host):
        raise SetupError(
            f"SKERRY_TOKEN is not set, and the run at {host} is not on loopback. {tokens.MAKE_TOKEN}"
        )
    return tokens.own_token()
