"""Posts a run's result to a webhook. It runs in its own process, so it can also report a kill."""

import base64
import json
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from kiln.observe.forwarding.follow import say
from kiln.signals import ignore_stop_signals

_PAUSES = (2, 10, 30)
_TIMEOUT_SECONDS = 15
_MOST_CHARACTERS = 1800
"""Discord's limit is 2,000."""


def deliver() -> None:
    """Reads from standard input the URL, the message to post after a kill and, if the run survives, the real one."""
    ignore_stop_signals()
    url, *messages = map(json.loads, sys.stdin)
    for pause in (0, *_PAUSES):
        time.sleep(pause)
        failure = _post(url, messages[-1])
        say(failure=failure)
        if not failure:
            return


def body_for(host: str, message: dict[str, Any]) -> dict[str, Any]:
    """The payload in each chat service's format, escaped so that the text cannot become a mention or a link."""
    text = message["text"][:_MOST_CHARACTERS]

    def is_at(*domains: str) -> bool:
        return any(f".{host}".endswith(f".{domain}") for domain in domains)

    if is_at("dingtalk.com", "weixin.qq.com"):
        return {"msgtype": "text", "text": {"content": text}}
    if is_at("feishu.cn", "larksuite.com"):
        return {"msg_type": "text", "content": {"text": text.replace("<at", "< at")}}
    if is_at("discord.com", "discordapp.com"):
        return {"content": text, "allowed_mentions": {"parse": []}}
    if is_at("slack.com"):
        return {"text": text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")}
    return message


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow a redirect with a GET, and lose the message."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


def _post(url: str, message: dict[str, Any]) -> str | None:
    """Returns the failure, if any. It never includes the URL, which is a secret."""
    parts = urlsplit(url)
    login, _, place = parts.netloc.rpartition("@")
    headers = {"Content-Type": "application/json", "User-Agent": "torchkiln"}
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
    target = parts._replace(netloc=place, path=quote(parts.path, "%/:@"), query=quote(parts.query, "%&=+/:@,"))
    request = urllib.request.Request(
        target.geturl(), json.dumps(body_for(parts.hostname or "", message)).encode(), headers
    )
    try:
        with urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS) as reply:
            return _refusal_in(reply.read(4096))
    except urllib.error.HTTPError as error:
        return f"it returned HTTP {error.code}"
    except Exception as error:
        reason = getattr(error, "reason", error)
        return getattr(reason, "strerror", None) or type(reason).__name__


def _refusal_in(reply: bytes) -> str | None:
    """DingTalk, WeCom and Feishu report errors with HTTP 200."""
    with suppress(ValueError, AttributeError):
        answer = json.loads(reply)
        if (code := answer.get("errcode") or answer.get("code")) not in (None, 0, 200):
            return f"it returned error {code}"
    return None
