"""Hiding the secrets in a camera's address."""

import re

_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s&;"']+)"""
_NAMED = re.compile(rf"(?i)((?:pass|pw|token|secret|key|auth)[\w-]*\s*=\s*){_VALUE}")
_QUERY_FIELD = re.compile(r"([?&;])(?:([\w.%-]+=)([^&;]*)|[^&;]+)")
_HARMLESS = {"camera=", "channel=", "profile=", "resolution=", "stream=", "subtype="}
_COMMON_WORDS = (
    "amp|api|av|axis|bin|cam|camera|cgi|ch|channel|cif|dash|feed|h|hd|hevc|high|hls|image|img|index|isapi|jpeg|jpg|live|"
    "low|main|manifest|master|media|mjpeg|mjpg|mpeg|net|onvif|out|p|picture|play|playlist|preview|profile|realmonitor|"
    "rtsp|s|sd|sdp|shot|smp|snap|snapshot|stream|streaming|sub|track|type|unicast|user|v|video"
)
_COMMON = re.compile(
    rf"(?i)(?:{'|'.join(sorted(_COMMON_WORDS.split('|'), key=len, reverse=True))})s?|(?<!\d)\d{{1,3}}(?!\d)"
)
"""What makers put in the paths of all their cameras. Anything else there may be a password or a key."""
_SUFFIX = re.compile(r"(?i)(?:\.(?:(avi|bmp|gif|jpe?g|mkv|mov|mp4|png|tiff?|web[mp])|flv|m3u8|mpd|ts))?#?$")
_NAME_WORD = re.compile(r"(?:[A-Z]?[a-z]{0,12}|[A-Z]{1,4})\d{0,6}|\d{1,12}")
_KEY_LENGTH = 12


def is_pipeline(text: str) -> bool:
    return bool(re.match(r"\s*\w+(\s.*)?!", text, re.DOTALL))


def redact(text: str) -> str:
    """A URL or GStreamer pipeline without its login, its query values and all in its path that may be a key."""
    if is_pipeline(text):
        text = re.sub(r"""(?<=")\w+://[^"]*|(?<=')\w+://[^']*|\w+://\S*""", lambda url: _redact_url(url[0]), text)
        return _NAMED.sub(r"\1***", text)
    return _redact_url(text) if "://" in text or re.search(r":.*@", text) else text


def _redact_url(url: str) -> str:
    # People paste passwords unescaped, so all before the last @ goes, slashes and question marks included.
    scheme, rest = re.findall(r"(?s)^(\w+://)?(.*)", url)[0]
    login, at, rest = rest.rpartition("@")
    if re.search(r"/.*[?&]\w+=", login):  # That @ may be inside a query value, whose tail must go too.
        return f"{scheme}***"
    path, mark, query = rest.partition("?")
    host, *steps = path.split("/")
    shown = [_NAMED.sub(r"\1***", host), *map(_redact_step, steps)]
    if scheme.lower().startswith("rtmp") and len(steps) > 1:
        shown[-1] = _hidden(steps[-1])
    query = _QUERY_FIELD.sub(_redact_field, mark + query)
    return scheme + ("***@" if at else "") + "/".join(shown) + query


def _redact_step(step: str) -> str:
    suffix = _SUFFIX.search(step)
    assert suffix
    stem = step[: suffix.start()]
    if "=" in stem:
        return _QUERY_FIELD.sub(_redact_field, "&" + step)[1:]
    if not _COMMON.sub("", stem).strip("-_.") and sum(map(str.isdigit, stem)) <= 5:
        return step
    words = re.split(r"[-_.]|%20", stem)
    if suffix[1] and len(stem) < 32 and all(map(_NAME_WORD.fullmatch, words)):  # A file that a person has named.
        return step
    return _hidden(stem) + suffix[0]


def _redact_field(field: re.Match[str]) -> str:
    return field[0] if field[2] in _HARMLESS and "=" not in field[3] else f"{field[1]}{field[2] or ''}***"


def _hidden(secret: str) -> str:
    """A long key leaves 16 bits of its hash, to tell cameras apart. That would help to guess a short password."""
    if len(secret) < _KEY_LENGTH:
        return "***"
    from hashlib import sha256

    return "***" + sha256(secret.encode(errors="replace")).hexdigest()[:4]
