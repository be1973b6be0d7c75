"""MkDocs hooks that let pages link as they do in the repository.

The README becomes the home page. A link to a function's file, whose text is that function's name, goes to
its entry in the API. Any other file outside `docs` is copied into the site.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
FROM_THE_TOP = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"\[([^\[\]]*)\]\(([^:()#\s]+)(#[^()\s]*)?\)")


def on_files(files, config):
    def add(uri, text):
        if old := files.get_file_from_path(uri):
            files.remove(old)
        files.append(File.generated(config, uri, content=text))

    def place(path):
        """Return a file's or folder's address in the site, adding it if need be."""
        if path.is_relative_to(DOCS):
            return path.relative_to(DOCS).as_posix()
        name = path.relative_to(ROOT).as_posix()
        uri = FROM_THE_TOP.get(name) or (f"files/{name}/index.html" if path.is_dir() else f"files/{name}")
        if name not in FROM_THE_TOP and path.exists() and uri not in files.src_uris:
            add(uri, listing(path) if path.is_dir() else path.read_bytes())
        return uri

    def listing(folder):
        names = [Path(place(x)).name for x in sorted(folder.glob("[!.]*")) if x.is_file()]
        return "<!doctype html>" + "".join(f'<p><a href="{name}">{name}</a></p>' for name in names)

    def relinked(page):
        def link(match):
            text, path = match[1], Path(os.path.normpath(page.parent / match[2]))
            if path.suffix == ".py" and re.fullmatch(r"`[\w.]+`", text) and not text.endswith(".py`"):
                return f"[{text}][{'.'.join(path.relative_to(ROOT).with_suffix('').parts)}.{text[1:-1]}]"
            return f"[{text}]({place(path)}{match[3] or ''})"

        parts = re.split(r"(```.*?```)", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        return "".join(part if part.startswith("```") else LINK.sub(link, part) for part in parts)

    for page in [*DOCS.glob("*.md"), *(ROOT / name for name in FROM_THE_TOP)]:
        add(place(page), relinked(page))
    return files
