"""docs/commands.md against the parser."""

import re

from tests.support.interface import flags
from tests.support.runs import ROOT


def test_each_commands_section_has_all_of_its_options_and_no_others():
    page = (ROOT / "docs/commands.md").read_text()
    sections = dict(re.findall(r"^## vit2d (\w+)\n(.*?)(?=^## |\Z)", page, re.M | re.S))
    documented = set()
    for command, section in sections.items():
        usage = re.search(r"```text\n(.*?)```", section, re.S)[1]
        documented |= {f"{command} {option}" for option in re.findall(r"--[\w-]+", usage)}
    parsed = flags()
    options = {name for name in parsed if " --" in name and not name.endswith(" --help")}
    assert set(sections) == {name.split()[0] for name in parsed}
    assert documented == options

    shared = page.partition("## Shared options")[2].partition("\n## ")[0]
    for name in options:
        command, option = name.split()
        rows = re.findall(rf"^\| `{option}[ `].*", sections[command] + shared, re.M)
        assert rows, f"{name} is in no table"
        for choice in parsed[name]["choices"]:
            assert f"`{choice}`" in rows[0], f"{name} {choice}"
