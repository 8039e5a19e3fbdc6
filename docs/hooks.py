"""For mkdocs: the pages at the repository's root join the site, and links written for the repository still work."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
ROOT_PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")
LINK = re.compile(r"(?<![\w\]])\[([^\[\]]+)\]\((?!\w+:)([^)#\s]+)(#[^)\s]*)?\)")


def on_files(files, config):
    for name in ROOT_PAGES:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown, page, **_):
    def relink(link):
        target = (Path(page.file.abs_src_path).parent / link[2]).resolve()
        if target.exists() and target.suffix != ".md":  # source files are not on the site
            return link[1]
        return f"[{link[1]}]({link[2].removeprefix('docs/').removeprefix('../')}{link[3] or ''})"

    return LINK.sub(relink, markdown)
