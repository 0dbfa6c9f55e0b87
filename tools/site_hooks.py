"""MkDocs hooks: the pages that lie outside docs/, and the table that comes from the code."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}
_LANGUAGES = {".h": "cpp", ".cc": "cpp", ".c": "c", ".py": "python"}
_LINK = re.compile(r"(?<=\]\()[^)#]+")


def _page_of(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    name = str(path.relative_to(ROOT))
    return _PAGES.get(name, f"source/{name}.md")


def _listing(path: Path) -> str:
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return "".join(
        f"# {x.relative_to(ROOT)}\n\n```{_LANGUAGES.get(x.suffix, '')}\n{x.read_text()}```\n\n"
        for x in files
    )


def on_files(files: Any, config: Any) -> Any:
    """Add the root's pages, and a listing of each source file that a page links to."""
    pages = [*DOCS.rglob("*.md"), *(ROOT / name for name in _PAGES)]
    linked = {
        (page.parent / x).resolve() for page in pages for x in _LINK.findall(page.read_text())
    }
    for path in {*linked, *pages}:
        if not path.is_relative_to(DOCS):
            text = path.read_text() if path.name in _PAGES else _listing(path)
            files.append(File.generated(config, _page_of(path), content=text))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Turn the links between files into links between pages."""
    uri = page.file.src_uri
    if uri.startswith("source/"):
        return markdown
    if uri == "support.md":
        sys.path += [str(ROOT / "tools"), str(ROOT / "tests" / "support")]
        import support_table

        markdown = markdown.replace("<!-- The table of calls -->", support_table.markdown())
    folder = ROOT if uri in _PAGES.values() else (DOCS / uri).parent
    return _LINK.sub(
        lambda x: os.path.relpath(_page_of((folder / x[0]).resolve()), Path(uri).parent), markdown
    )
