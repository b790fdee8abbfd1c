"""Requests that wait when they are told to, and whose failures give no secret away."""

import time
from typing import Any

import httpx

from pallasbench.errors import UsageError
from pallasbench.report.text import printable

TIMEOUT_S = 30
MOST_ATTEMPTS = 4
MOST_WAIT_S = 120


class Service:
    """`secret` is its token, or the secret part of its address."""

    def __init__(self, name: str, secret: str, headers: dict[str, str] | None = None) -> None:
        self._name, self._secret, self._headers = name, secret, headers

    def request(self, method: str, url: str, body: Any = None) -> httpx.Response:
        """Only a request that was turned away is repeated, so nothing is posted twice."""
        for attempts_left in reversed(range(MOST_ATTEMPTS)):
            try:
                response = httpx.request(
                    method, url, json=body, headers=self._headers, timeout=TIMEOUT_S
                )
            except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
                # Its message may quote the address or a header.
                raise UsageError(f"cannot reach {self._name}: {type(error).__name__}") from None
            wait_s = response.headers.get("retry-after", "")
            if response.status_code not in (403, 429) or not wait_s.isdecimal():
                return response
            if not attempts_left or int(wait_s) > MOST_WAIT_S:
                break
            time.sleep(int(wait_s))
        raise self.refusal(response)

    def refusal(self, response: httpx.Response) -> UsageError:
        said = printable(response.text.replace(self._secret, "***"))[:200]
        return UsageError(f"{self._name} refused it with {response.status_code}: {said}")
