"""A camera's address: what FFmpeg is given, what it may open on the way, and what people are shown."""

import os
import re
from urllib.parse import quote

import certifi

from parallelvlm.errors import OptionError, VideoError, printable

# By scheme, the protocols that a stream may lead to. With no `file` among them, a playlist cannot read the disk.
_WEB = "http,https,tcp,tls,crypto,httpproxy"
PROTOCOLS = {
    "http": _WEB,
    "https": _WEB,
    "rtsp": "rtsp,rtp,udp,tcp",
    "rtsps": "rtsps,rtp,srtp,udp,tcp,tls",
    "rtmp": "rtmp,tcp",
    "rtmps": "rtmps,tcp,tls",
    "rtp": "rtp,udp",
    "udp": "udp",
    "tcp": "tcp",
}
SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
# People paste a password as it is, with any @, / or # in it. Digits and then a slash are a port.
LOGIN = re.compile(r"([^:/?#\[]*):(?!\d+[/?])(.*)@", re.DOTALL)
QUERY = re.compile(r"\?[^@]*=")
SECRET_IN_PATH = re.compile(r"(passw(?:or)?d|pass|pwd|token|key|secret|auth)=[^&/]*", re.IGNORECASE)
VARIABLE = re.compile(r"\$\{(\w+)\}")


def is_address(given: object) -> bool:
    return isinstance(given, str) and bool(SCHEME.match(given))


def public_name(address: str) -> str:
    """Without its login and its query. Some cameras take the password in the path."""
    scheme, _, rest = address.partition("://")
    _, has_login, rest = rest.rpartition("@")
    if "=" in address.removesuffix(rest).partition("?")[2]:
        return printable(f"{scheme}://***")  # the @ may be part of the query
    place, has_query, _ = rest.partition("?")
    place = SECRET_IN_PATH.sub(r"\1=***", place)
    return printable(f"{scheme}://{'***@' * bool(has_login)}{place}{'?***' * bool(has_query)}")


def with_variables(address: str) -> str:
    """`${NAME}` stands for that environment variable, which may be the whole address or any part of it."""

    def value(match: re.Match[str]) -> str:
        if not (found := os.environ.get(match[1])):
            raise OptionError(f"the environment variable {match[1]} is not set")
        is_in_login = "://" in address[: match.start()] and "@" in address[match.end() :]
        return quote(found, safe="") if is_in_login else found

    return VARIABLE.sub(value, address)


def as_url(address: str) -> str:
    """The address with its scheme in lower case, and its login escaped."""
    scheme, _, rest = address.strip().partition("://")
    if login := LOGIN.match(QUERY.split(rest)[0]):
        if re.search(r"^[^/?#]*@.*/", login[2]):  # else the password might go to a host that is named in the path
            raise VideoError("an address has an @ that may be its password's or its path's; write that one as %40")
        rest = f"{quote(login[1], safe='%')}:{quote(login[2], safe='%')}@{rest[login.end() :]}"
    return f"{scheme.lower()}://{rest}"


def ffmpeg_options(url: str, name: str, verify_tls: bool) -> dict[str, str]:
    scheme, _, rest = url.partition("://")
    if scheme not in PROTOCOLS:
        raise VideoError(f"{name} cannot be watched; an address begins with {', '.join(PROTOCOLS)}")
    if not rest or not url.isprintable():
        raise VideoError(f"{name} is not a valid address")
    return {
        "protocol_whitelist": PROTOCOLS[scheme],
        "tls_verify": str(int(verify_tls)),
        "ca_file": os.environ.get("SSL_CERT_FILE") or certifi.where(),
        "rtsp_flags": "prefer_tcp",  # a busy machine loses datagrams, and with them whole groups of pictures
        "live_start_index": "-1",  # HLS begins at its newest segment
        "overrun_nonfatal": "1",  # UDP goes on after its buffer has been full
    }
