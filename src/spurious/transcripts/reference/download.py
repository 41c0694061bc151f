"""Download of origin files into a cache that is keyed by checksum."""

import hashlib
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

import httpx2
from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from spurious.errors import InputError
from spurious.text import pluralize
from spurious.transcripts.limits import MEGABYTE
from spurious.transcripts.reference.manifest import OriginFile, ReferenceSource

MIRROR_VARIABLE = "SPURIOUS_REFERENCE_MIRROR"
RETRY_DELAYS_SECONDS = (1.0, 4.0)
_DEFAULT_BASE_URL = "https://raw.githubusercontent.com"
_GONE_STATUS_CODES = (404, 410, 451)
_WORKER_COUNT = 6
_TIMEOUT_SECONDS = 30


def get_cache_path(file: OriginFile) -> Path:
    return user_cache_path("spurious") / "reference" / file.sha256


def download_sources(sources: Sequence[ReferenceSource]) -> dict[str, str]:
    """Cache the files of `sources`. Return the path of a missing file for each source, by name, that has gone.

    Raises:
        InputError: For any other failure. Leaving the source out would change a run's inputs when it resumes.
    """
    pending = {
        _get_origin_path(source, file): file
        for source in sources
        for file in source.required_files
        if not _is_cached(file)
    }
    missing_paths = _download_files(pending) if pending else set()
    return {
        source.name: path
        for source in sources
        for file in source.required_files
        if (path := _get_origin_path(source, file)) in missing_paths
    }


def _get_origin_path(source: ReferenceSource, file: OriginFile) -> str:
    return f"{source.repository}/{source.commit}/{quote(file.path)}"


def _is_cached(file: OriginFile) -> bool:
    path = get_cache_path(file)
    return os.access(path, os.R_OK) and hashlib.sha256(path.read_bytes()).hexdigest() == file.sha256


def _download_files(files_by_path: dict[str, OriginFile]) -> set[str]:
    """Return the paths that have gone."""
    total_size = sum(file.size for file in files_by_path.values())
    file_count = pluralize(len(files_by_path), "file")
    print(f"Downloading {file_count} of public transcripts ({total_size / MEGABYTE:.1f} MB).", file=sys.stderr)
    console, columns = Console(stderr=True), (BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with (
        Progress(
            *columns,
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not (console.is_terminal or console.is_jupyter),
        ) as progress,
        httpx2.Client(timeout=_TIMEOUT_SECONDS, follow_redirects=True) as client,
        ThreadPoolExecutor(_WORKER_COUNT) as executor,
    ):
        advance = partial(progress.advance, progress.add_task("", total=total_size))
        results = executor.map(partial(_download_file, client, advance), files_by_path, files_by_path.values())
        return {path for path, is_saved in zip(files_by_path, results, strict=True) if not is_saved}


def _download_file(client: httpx2.Client, advance: Callable[[int], None], path: str, file: OriginFile) -> bool:
    """Save `file` in the cache, or return False if it has gone."""
    url = f"{(os.environ.get(MIRROR_VARIABLE) or _DEFAULT_BASE_URL).rstrip('/')}/{path}"
    # The marker lets later commands run offline. The file is still requested once by each, in case it is back.
    gone_marker = get_cache_path(file).with_suffix(".gone")
    for delay in (0, *RETRY_DELAYS_SECONDS):
        time.sleep(delay)
        try:
            content = _request_content(client, advance, url, file.size)
            break
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            if gone_marker.exists():
                return False
            cause = f"HTTP {error.response.status_code}" if isinstance(error, httpx2.HTTPStatusError) else repr(error)
    else:
        raise InputError(
            f"Cannot download {_remove_credentials(url)}: {cause}. Run again to continue with the remaining files, "
            f"or set {MIRROR_VARIABLE} to the URL of a mirror."
        )
    if content is None:
        _save_file(gone_marker, b"")
        return False
    if hashlib.sha256(content).hexdigest() != file.sha256:
        raise InputError(
            f"{_remove_credentials(url)} does not have the pinned SHA-256 checksum {file.sha256}, and was discarded. "
            "A proxy or mirror may have altered it."
        )
    _save_file(get_cache_path(file), content)
    return True


def _request_content(client: httpx2.Client, advance: Callable[[int], None], url: str, max_size: int) -> bytes | None:
    with client.stream("GET", url) as response:
        if response.status_code in _GONE_STATUS_CODES:
            return None
        content = bytearray()
        for chunk in response.raise_for_status().iter_bytes():
            content += chunk
            advance(len(chunk))
            if len(content) > max_size:
                break
        return bytes(content)


def _remove_credentials(url: str) -> str:
    return re.sub("//[^/]*@", "//", url, count=1)


def _save_file(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as directory:  # Another process may be saving the same file.
            temporary_path = Path(directory, path.name)
            temporary_path.write_bytes(content)
            temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write to the cache directory {path.parent}: {error.strerror}.") from None
