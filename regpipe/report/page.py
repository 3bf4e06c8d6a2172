"""Rendering a template to one self-contained HTML file."""

from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from regpipe.core.version import __version__
from regpipe.io.outputs import write_text


def write_page(path: Path, name: str, script_names: Sequence[str], /, **context: object) -> None:
    """Render templates/`name`.html with inline styles and scripts. The Content Security Policy allows no others."""
    style, script = _read_assets(["page.css", f"{name}.css"]), _read_assets(script_names)
    policy = (
        f"default-src 'none'; img-src data:; style-src {_hash_source(style)}; script-src {_hash_source(script)}; "
        "base-uri 'none'; form-action 'none'"
    )
    template = _get_environment().get_template(f"{name}.html")
    write_text(path, template.render(style=style, script=script, policy=policy, version=__version__, **context))


def encode_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"


def format_number(value: float | None, spec: str = "z.1f") -> str:
    return "\N{EN DASH}" if value is None else format(value, spec).replace("-", "\N{MINUS SIGN}")


def format_name(identifier: str) -> str:
    return identifier.replace("_", " ")


def format_count(quantity: int, noun: str) -> str:
    return f"{quantity:,} {noun}{'' if quantity == 1 else 's'}"


@cache
def _get_environment() -> Environment:
    loader = PackageLoader("regpipe.report")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "format_number": format_number,
        "format_signed": lambda value: format_number(value, "+z.1f"),
        "format_count": format_count,
        "format_name": format_name,
        "to_data_url": lambda text, media_type: encode_data_url(text.encode(errors="replace"), media_type),
        "format_day": lambda date, first_date: f"day {format_number(date.number - first_date.number, ',')}",
        "to_relative_url": lambda path: f"./{quote(path, errors='replace')}",  # never a scheme or a host
    }
    return environment


def _read_assets(names: Sequence[str]) -> str:
    return "\n".join((files("regpipe.report") / "static" / name).read_text(encoding="utf-8") for name in names)


def _hash_source(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
