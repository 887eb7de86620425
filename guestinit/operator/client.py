"""Requests to an admin service: paced, and retried where that is safe."""

from functools import partial
from time import monotonic, sleep
from typing import Any, Optional
from urllib.parse import urlencode

import tenacity

from guestinit.runtime import web

TIMEOUT = 30.0
ATTEMPTS = 4
_LONGEST_WAIT = 60  # a service that asks for more than this ends the pass instead
_TURNED_AWAY = (420, 429, 503)


class Pace:
    """Spaces requests evenly, with no bursts."""

    def __init__(self, rate: float) -> None:
        self._gap = 1 / rate
        self._next = 0.0

    def wait(self) -> None:
        if (delay := self._next - monotonic()) > 0:
            sleep(delay)
        self._next = monotonic() + self._gap


class Client:
    """Raises WebError, with the service named in its message."""

    def __init__(self, name: str, url: str, pace: Pace) -> None:
        self._name = name
        self._url = url
        self._pace = pace

    def get(self, path: str, **query: object) -> Any:
        return self.call("GET", f"{path}?{urlencode(query)}" if query else path)

    def get_objects(self, path: str, **query: object) -> list[dict[str, Any]]:
        listed = self.get(path, **query)
        if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
            raise self.malformed(f"the reply to GET {path} is not a list of objects")
        return listed

    def malformed(self, cause: str) -> web.WebError:
        return web.WebError(f"{self._name} at {self._url}: {cause}")

    def call(self, method: str, target: str, body: object = None) -> Any:
        def attempt() -> Any:
            self._pace.wait()
            return web.request(method, self._url + target, body=body, timeout=TIMEOUT)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(partial(_is_worth_retrying, method)),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=_delay,
            sleep=sleep,
            reraise=True,
        )
        try:
            return retrying(attempt)
        except web.WebError as error:
            error.args = (f"{self._name} at {self._url}: {error}",)
            raise


def _is_worth_retrying(method: str, error: BaseException) -> bool:
    if not isinstance(error, web.WebError) or (error.retry_after or 0) > _LONGEST_WAIT:
        return False
    # After a lost reply a write's job may exist, so only an outright refusal is tried again.
    return error.transient if method == "GET" else error.status in _TURNED_AWAY


def _delay(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    asked: Optional[float] = getattr(error, "retry_after", None)
    return (asked or 0) + tenacity.wait_random_exponential(multiplier=1)(state)
