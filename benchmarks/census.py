"""Which of timm's pretrained ViT and EVA architectures load and export: python -m benchmarks.census"""

import re

from tests.support.census import architectures, outcome

from .report import markdown


def main() -> None:
    names, refused = architectures(), dict[str, list[str]]()
    for name in names:
        if refusal := outcome(name):
            refused.setdefault(re.sub(r".* has |, which vit2d.*| \(\w+\)", "", refusal), []).append(name)
    print(f"{len(names) - sum(map(len, refused.values()))} of {len(names)} give timm's output.")
    rows = [[cause, str(len(members)), ", ".join(members)] for cause, members in refused.items()]
    print(markdown([["Refused for", "Count", "Names"], *rows]))


if __name__ == "__main__":
    main()
