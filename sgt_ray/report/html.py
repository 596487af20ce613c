"""Writing an HTML page that needs no network and runs no script."""

from typing import Any

import jinja2

from sgt_ray import storage, terminal
from sgt_ray.blocks import ownership
from sgt_ray.blocks.manifest import REPORT
from sgt_ray.blocks.reader import as_url


def place_of_page(output: str, to: str | None) -> str:
    """The URL for a report: OUTPUT/report.html, unless `to` says otherwise.

    It refuses to replace anything but a page of ours.
    """
    url = as_url(to) if to else f"{output}/{REPORT}"
    if ownership.exists(url) and not ownership.is_our_report(url):
        raise ownership.not_ours(url, "name another file with --to")
    return url


def write_page(url: str, template: str, **values: Any) -> None:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("sgt_ray.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: terminal.printable(value) if type(value) is str else value,
    )
    pages.filters.update(number="{:,}".format, percent="{:.2%}".format)
    pages.filters.update(amount=terminal.count, duration=terminal.duration, value=terminal.value)
    storage.write(url, pages.get_template(template).render(**values).encode())
