"""Asks CloudAPI where an account's volumes are. The budget, backoff and cache are the caller's."""

from typing import TYPE_CHECKING, Optional
from urllib.parse import quote

from guestinit.config import CloudApiSettings
from guestinit.errors import GuestinitError
from guestinit.inputs.filesystem_path import place
from guestinit.sources.cloudapi.signing import SigningError, load_signer

if TYPE_CHECKING:
    from guestinit.runtime.web import WebError

TIMEOUT = 10.0
_MAX_SKEW = 300  # seconds that CloudAPI lets a signed date be off


class CloudApiError(GuestinitError):
    """CloudAPI gave no list. `retry_after` is the delay that it asked for, in seconds."""

    def __init__(self, message: str, retry_after: Optional[float] = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def list_volumes(settings: CloudApiSettings) -> dict[str, tuple[str, str]]:
    """The address and export of each ready volume, by name, from exactly one request.

    A volume whose server is stopped is left out, so absence never means that it was deleted.
    """
    from email.utils import formatdate

    from guestinit.runtime import web

    account = "/" + quote(settings.account, safe="@")
    holder = f"{account}/users/{quote(settings.user, safe='@')}" if settings.user else account
    path = f"{account}/volumes"
    try:
        signer = load_signer(settings.key)
        target = web.split_url(settings.url).path + path
    except (SigningError, web.WebError) as error:
        raise CloudApiError(f"CloudAPI: {error}") from None
    date = formatdate(usegmt=True)
    headers = {
        "Accept-Version": "~9",
        "Date": date,
        "Authorization": signer.authorization(holder, "GET", target, date),
    }
    try:
        listed = web.request(
            "GET", settings.url, path, headers=headers, timeout=TIMEOUT, ca_file=settings.ca_file
        )
    except web.WebError as error:
        advice = _advice(error, settings, signer.fingerprint)
        message = f"CloudAPI at {settings.url}: {str(error).rstrip('.')}. {advice}"
        raise CloudApiError(message.strip(), error.retry_after) from None
    if not isinstance(listed, list) or (listed and not any(map(_is_volume, listed))):
        raise CloudApiError(f"CloudAPI at {settings.url}: the reply is not a list of volumes.")
    ready = (each for each in filter(_is_volume, listed) if each.get("state", "ready") == "ready")
    places = ((volume["name"], place(volume.get("filesystem_path"))) for volume in ready)
    return {name: found for name, found in places if found}


def _is_volume(item: object) -> bool:
    return isinstance(item, dict) and isinstance(item.get("name"), str)


def _advice(error: "WebError", settings: CloudApiSettings, fingerprint: str) -> str:
    who = f"user {settings.user} of " if settings.user else ""
    who += f"account {settings.account}"
    if error.status in (400, 401, 403) and error.skew and abs(error.skew) >= _MAX_SKEW:
        way = "ahead of" if error.skew > 0 else "behind"
        return (
            f"This guest's clock is {abs(error.skew):.0f} s {way} CloudAPI's, "
            f"which allows {_MAX_SKEW} s. Set the clock."
        )
    if error.status == 401:
        return f"Check that {who} has the key MD5:{fingerprint} (`triton key list`)."
    if error.status == 403:
        return f"Check that {who} is enabled and may list volumes."
    if error.status == 404:
        return "Check the URL and the account, and that this data centre offers volumes."
    if error.status in (420, 429):
        return "The request limit is shared by the whole account."
    if "certificate is not trusted" in str(error):
        return "For a private authority, set ca_file under [cloudapi]."
    return ""
