"""Asks CloudAPI where an account's volumes are. The budget, backoff and cache are the caller's."""

from email.utils import formatdate
from urllib.parse import quote, urlsplit

from guestinit.config import CloudApiSettings
from guestinit.errors import GuestinitError
from guestinit.inputs.paths import place
from guestinit.runtime import web
from guestinit.sources.cloudapi.signing import sign
from guestinit.sources.feed import FetchError

TIMEOUT = 10.0
_MAX_SKEW = 300  # seconds that CloudAPI lets a signed date be off


def list_volumes(settings: CloudApiSettings) -> dict[str, tuple[str, str]]:
    """The address and export of each ready volume, by name, from exactly one request.

    A volume whose server is stopped is left out, so absence never means that it was deleted.
    """
    account = "/" + quote(settings.account, safe="@")
    holder = f"{account}/users/{quote(settings.user, safe='@')}" if settings.user else account
    url = f"{settings.url}{account}/volumes"
    headers = {"Accept-Version": "~9", "Date": (date := formatdate(usegmt=True))}
    try:
        headers["Authorization"], fingerprint = sign(settings.key, holder, urlsplit(url).path, date)
    except GuestinitError as error:
        raise FetchError(f"CloudAPI: {error}") from None
    try:
        listed = web.request("GET", url, headers=headers, timeout=TIMEOUT, ca_file=settings.ca_file)
    except web.WebError as error:
        advice = _advice(error, settings, fingerprint)
        message = f"CloudAPI at {settings.url}: {str(error).rstrip('.')}. {advice}"
        raise FetchError(message.strip(), error.retry_after) from None
    if not isinstance(listed, list) or (listed and not any(map(_is_volume, listed))):
        raise FetchError(f"CloudAPI at {settings.url}: the reply is not a list of volumes.")
    ready = (each for each in filter(_is_volume, listed) if each.get("state", "ready") == "ready")
    places = ((volume["name"], place(volume.get("filesystem_path"))) for volume in ready)
    return {name: found for name, found in places if found}


def _is_volume(item: object) -> bool:
    return isinstance(item, dict) and isinstance(item.get("name"), str)


def _advice(error: web.WebError, settings: CloudApiSettings, fingerprint: str) -> str:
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
