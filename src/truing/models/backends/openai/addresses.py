"""Where an endpoint is, and which key, if any, is meant for it."""

import ipaddress
import os
import re
from collections.abc import Set
from dataclasses import dataclass
from urllib.parse import urlsplit

from truing.core.errors import InputError

_OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"
_OPENAI_ORIGIN = "https://api.openai.com"
_PORTS = {"http": 80, "https": 443}
_FORM = "Write it as http://HOST:PORT/v1, or https://HOST/v1."
_MIN_DISTINCTIVE_KEY_LENGTH = 8


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int | None
    """None for the scheme's own."""
    path: str

    @classmethod
    def parse(cls, text: str) -> "Address":
        """No message quotes `text`, which may hold a key."""
        try:
            parts = urlsplit(text.strip())
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            raise InputError(f"The endpoint's host or port cannot be read. {_FORM}") from None
        if parts.scheme not in _PORTS or not host or re.search(r"\s", text.strip()):
            raise InputError(f"The endpoint's address is not a whole URL. {_FORM}")
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        address = cls(parts.scheme, host, None if port == _PORTS[parts.scheme] else port, path)
        if "@" in parts.netloc or parts.query:
            raise InputError(
                "An endpoint's address is stored in the report, so it takes no password and no ?query. "
                f"Write {address.url}, and put its key in the environment variable {address.key_variable}."
            )
        return address

    @property
    def origin(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}" + (f":{self.port}" if self.port is not None else "")

    @property
    def url(self) -> str:
        return self.origin + self.path

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def key_variable(self) -> str:
        """A hyphen becomes two underscores, since a-b.com and a.b.com have different owners."""
        host = re.sub(r"\W", "_", self.host.replace("-", "__")).upper()
        return f"TRUING_KEY_{host}" + (f"_{self.port}" if self.port is not None else "")


@dataclass(frozen=True, repr=False)
class Key:
    variable: str
    value: str

    def redact(self, text: str, *, is_reply: bool = False) -> str:
        """A short key may be an ordinary word, which a reply must keep."""
        if len(self.value) >= _MIN_DISTINCTIVE_KEY_LENGTH:
            return text.replace(self.value, "[key]")
        return text if is_reply else re.sub(rf"(?<!\w){re.escape(self.value)}(?!\w)", "[key]", text)


def key_for(address: Address, servers: Set[str]) -> Key | None:
    """`servers` are the origins of all the run's endpoints. OPENAI_API_KEY is often set for some other purpose."""
    owner = os.environ.get("OPENAI_BASE_URL", "").strip()
    is_alone_here = not owner and address.is_loopback and servers == {address.origin}
    takes_openai_key = is_alone_here or origin_of(owner or _OPENAI_ORIGIN) == address.origin
    for variable in (address.key_variable, *[_OPENAI_KEY_VARIABLE] * takes_openai_key):
        if value := os.environ.get(variable, "").strip():
            if not re.fullmatch(r"[ -~]+", value):
                raise InputError(f"{variable} holds a line break or a character that no key has. Set it again.")
            return Key(variable, value)
    return None


def origin_of(url: str) -> str | None:
    try:
        return Address.parse(url).origin
    except InputError:
        return None
