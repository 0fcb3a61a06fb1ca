import json
import re


def code_of(page, blocks=None):
    """A Markdown page's Python blocks, or a notebook's cells, as one script."""
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        return "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "code")
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)[:blocks])
