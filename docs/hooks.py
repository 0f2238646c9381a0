"""MkDocs hooks that let the same Markdown read well on GitHub and in the site."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

# mkdocstrings takes a module's members from its __all__, and cannot see the names that are loaded lazily.
REFERENCE = """
::: mx_tensor
    options: {show_root_toc_entry: false}

::: mx_tensor.integrations.transformers.quantizer.MXQuantizationConfig
    options: {show_root_heading: true, show_root_full_path: false, members: false}

::: mx_tensor.integrations.transformers.cache.cache.MXCache
    options: {show_root_heading: true, show_root_full_path: false, members: [nbytes]}
"""


def on_files(files: Any, config: Any) -> None:
    """The README is the home page."""
    readme = Path(config.docs_dir).with_name("README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    return markdown + REFERENCE if page.file.src_uri == "api.md" else markdown
