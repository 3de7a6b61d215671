"""The check that finds mistakes in a config before torch is imported, which takes seconds."""

import ast
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .document import Document
from .loader import ConfigReader, find_config, validate
from .python_reader import key_lines
from .schema import Config
from .yaml_reader import read_assignment


def check_early(source: str | None, assignments: Sequence[str], is_whole: bool) -> None:
    """Raises what `load_config` would, as far as that shows without running a Python config or importing a task.

    Unless the config `is_whole`, the command adds to it, and so only unknown keys count.
    """
    reader = _StaticReader(processes=None)
    path = None if source is None else find_config(source, Path())
    document = Document() if path is None else reader.read(path)
    for assignment in assignments:
        document = document.overlaid_with(read_assignment(assignment))
    validate(document, path, only_keys=reader.met_python or not is_whole, without_torch=True)


class _StaticReader(ConfigReader):
    """Parses Python configs without running them."""

    met_python = False

    def read_python(self, text: str, path: Path) -> Document:
        """Returns the keys that the file writes into its sections, without their values."""
        self.met_python = True
        try:
            tree = ast.parse(text, str(path))
        except (SyntaxError, ValueError):
            return Document()
        origins = key_lines(tree, path)
        if ("train_data",) in origins or ("model", "type") in origins or "colossalai" in text:
            return Document()
        # A name that is used again may be changed, or be something other than a section. The keyword arguments of
        # `task` may be a Task's.
        uses = Counter(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
        sections = {name for name in Config.model_fields if uses[name] == 1 and name != "task"}
        values: dict[str, Any] = {}
        for key in origins:
            if len(key) == 2 and key[0] in sections:
                values.setdefault(key[0], {})[key[1]] = None
        return Document(values, origins)
