"""Fetching a published entry from an https URL or from Hugging Face, into a cache."""

import hashlib
import os
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urljoin, urlsplit

import filelock
import requests

from keras_condnets.errors import InputError, root_cause
from keras_condnets.layers.described import SEEN
from keras_condnets.models.backbones.backbone import hub_timeout
from keras_condnets.storage import SCRATCH, sha256, write_text
from keras_condnets.zoo.cards import CARD, MODEL, RECIPE, checksums, read_card

TIMEOUT = 30
MAX_BYTES = {CARD: 2**25, RECIPE: 2**25, MODEL: 2**33, SEEN: 2**31}
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_HUB = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?P<folder>(?:/[^/]+)*)/?", re.IGNORECASE)


class _Offline(InputError):
    """The host did not respond, so a cached copy may be used."""


def fetch(url: str) -> Path:
    """The local folder of the entry at `url`. With `#sha256=...` after it, only that `model.keras` is accepted."""
    place, _, fragment = url.strip().partition("#")
    if fragment and not re.fullmatch("sha256=[0-9a-f]{64}", fragment.lower()):
        raise InputError(f"Expected #sha256= and the 64 digits of the checksum of {MODEL}. Received: #{fragment}")
    pinned = fragment.lower().removeprefix("sha256=")
    folder = _from_hub(place) if place.lower().startswith("hf://") else _from_web(urlsplit(place), pinned)
    _check_pin(folder, pinned)
    return folder


def cache() -> Path:
    return Path(os.environ.get("KERAS_HOME", "~/.keras"), "condnets").expanduser()


def _check_pin(folder: Path, pinned: str) -> None:
    if pinned and (found := read_card(folder)["sha256"].get(MODEL)) != pinned:
        raise InputError(f"The published model has the SHA-256 checksum {found}, and the URL asks for {pinned}.")


def _from_hub(url: str) -> Path:
    if not (match := _HUB.fullmatch(url)):
        raise InputError(f"Expected hf://OWNER/NAME, then optionally @REVISION and /FOLDER. Received: {url}")
    import huggingface_hub as hub

    inside = match["folder"].lstrip("/")
    files = [f"{inside}/{file}".lstrip("/") for file in MAX_BYTES]
    try:
        options: dict[str, Any] = {
            "revision": match["revision"],
            "allow_patterns": files,
            "etag_timeout": hub_timeout(),
        }
        folder = Path(hub.snapshot_download(match["repo"], **options), inside)
    except Exception as error:  # Its errors derive from those of whichever HTTP library its release uses.
        raise InputError(f"Cannot fetch {url}: {error}") from error
    if not (folder / CARD).exists():
        raise InputError(f"{url} has no {CARD}. Expected an entry that `keras-condnets publish` wrote.")
    if not _is_intact(folder):
        raise InputError(f"{url} is incomplete or damaged: a file is missing, or lacks the checksum on its card.")
    return folder


def _from_web(url: SplitResult, pinned: str) -> Path:
    """Only the card is fetched every time. Each card has a folder of its own, so a model in use never changes."""
    url = url._replace(path=re.sub(f"/({re.escape(CARD)}|{re.escape(MODEL)})?$", "", url.path))
    home = cache() / hashlib.sha256(url.geturl().encode()).hexdigest()[:32]
    latest = home / "latest"
    _require_https(url)
    home.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(home / "lock"), tempfile.TemporaryDirectory(dir=home, prefix=SCRATCH) as scratch:
        for card in home.glob(f"*/{CARD}") if pinned else ():
            if _is_intact(card.parent) and read_card(card.parent)["sha256"][MODEL] == pinned:
                return card.parent
        draft = Path(scratch)
        try:
            _download(url, CARD, draft)
        except _Offline as error:
            if not latest.exists() or not _is_intact(folder := home / latest.read_text()):
                raise
            warnings.warn(f"{error} Using the copy that was fetched before.", stacklevel=2)
            return folder
        folder = home / sha256(draft / CARD)[:32]
        if not _is_intact(folder):
            _complete(url, draft, pinned)
            folder.mkdir(exist_ok=True)
            for file in (*checksums(read_card(draft)), CARD):  # It counts as an entry once it has a card.
                (draft / file).replace(folder / file)
        write_text(latest, folder.name)
        return folder


def _complete(url: SplitResult, draft: Path, pinned: str) -> None:
    """Download the files that the card in `draft` describes, and check them against it."""
    try:
        expected = checksums(read_card(draft))
    except InputError as error:
        raise InputError(str(error).replace(str(draft), _shown(url))) from error
    _check_pin(draft, pinned)
    for file in expected:
        _download(url, file, draft)
        if (found := sha256(draft / file)) != expected[file]:
            raise InputError(
                f"{_shown(url)}/{file} is damaged or was replaced: its SHA-256 checksum is {found}, "
                f"and its card says {expected[file]}."
            )


def _is_intact(folder: Path) -> bool:
    try:
        return all(sha256(folder / file) == expected for file, expected in checksums(read_card(folder)).items())
    except InputError, FileNotFoundError:
        return False


def _download(entry: SplitResult, file: str, folder: Path) -> None:
    url = entry._replace(path=f"{entry.path}/{file}")

    def stay_on_https(response: requests.Response, **_: object) -> None:
        if response.is_redirect:
            _require_https(urlsplit(urljoin(response.url, response.headers["location"])))

    try:
        with requests.get(url.geturl(), stream=True, timeout=TIMEOUT, hooks={"response": stay_on_https}) as response:
            if not response.ok:
                raise InputError(
                    f"Cannot fetch {_shown(url)}: HTTP {response.status_code} {response.reason}. "
                    "Expected the URL of a folder that `keras-condnets publish` wrote."
                )
            with (folder / file).open("wb") as out:
                for chunk in response.iter_content(2**20):
                    out.write(chunk)
                    if out.tell() > MAX_BYTES[file]:
                        raise InputError(f"{_shown(url)} is larger than the limit of {MAX_BYTES[file]:,} bytes.")
    except requests.RequestException as error:
        is_offline = not isinstance(error, requests.exceptions.SSLError | ValueError)
        raise (_Offline if is_offline else InputError)(f"Cannot fetch {_shown(url)}: {root_cause(error)}.") from error


def _require_https(url: SplitResult) -> None:
    """The checksums come over the same connection as the model, so the connection must be secure."""
    if url.scheme != "https" and not (url.scheme == "http" and url.hostname in _THIS_MACHINE):
        raise InputError(
            f"Expected a published entry at https://... or hf://OWNER/NAME. Received: {_shown(url)}. "
            "A model on a server is at http://HOST:8501/v1/models/NAME, and `serving.connect` reaches it."
        )


def _shown(url: SplitResult) -> str:
    return without_credentials(url.geturl())


def without_credentials(url: str) -> str:
    """`url` without a password or a query, which may hold a token."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()
