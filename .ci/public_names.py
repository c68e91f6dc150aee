"""A hook of MkDocs: the reference's headings have the names that users write."""

import re

# mkdocstrings gives a full path. Only a class that no user imports has modules in it.
PUBLIC = re.compile(r">bayes_cl\.(\w+)<")
RETURNED = re.compile(r">bayes_cl\.[\w.]+\.([A-Z]\w+)<")


def on_page_content(html: str, **_: object) -> str:
    return RETURNED.sub(r">\1<", PUBLIC.sub(r">bcl.\1<", html))
