"""A .txt file that is named as a source lists URLs, one on each line."""

import io

from sgt_ray import storage
from sgt_ray.errors import SgtError
from sgt_ray.recipe import Source
from sgt_ray.storage import File

_URL = ("http://", "https://", "s3://")


def is_url_list(file: File, source: Source) -> bool:
    """Whether a file is a list of URLs.

    Any .txt is one, unless the format lets it be data, and under half of its lines are URLs.
    """
    if not file.name.lower().endswith(".txt"):
        return False
    if source.format not in ("text", "csv"):
        return True
    with storage.open_file(file) as stream:
        lines = map(str.strip, stream.read(1 << 16).decode("utf-8-sig", "replace").splitlines())
    filled = [line for line in lines if line and not line.startswith("#")]
    return 2 * sum(line.startswith(_URL) for line in filled) > len(filled)


def listed_files(listing: File) -> list[File]:
    urls = []
    with io.TextIOWrapper(storage.open_file(listing), "utf-8-sig", "replace") as lines:
        for number, line in enumerate(map(str.strip, lines), 1):
            if line.startswith(_URL):
                urls.append(line)
            elif line and not line.startswith("#"):
                raise SgtError(
                    f"{listing.name}, line {number}: not an http(s):// or s3:// URL. A .txt file "
                    "is read as a list of URLs, in UTF-8. For a file of text, set `format: text`."
                )
    if not urls:
        raise SgtError(f"{listing.name} lists no URL.")
    return storage.each(urls[0], storage.stat, urls)
