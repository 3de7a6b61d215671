"""Trains a Vision Transformer: torchrun --nproc-per-node 4 train.py --config vit_base_2d.py"""

import sys

from vit2d.engine.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
