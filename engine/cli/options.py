"""The options of the `vit2d` command. docs/commands.md describes each. This file does not import torch."""

import argparse
from importlib.metadata import version

_WEIGHTS = "a file, a folder, a run, a Hugging Face id or a timm name"
_CONFIG = "a YAML or Python file, or a shipped one's name"


def _positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"should be a whole number from 1, not '{text}'")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of all commands."""
    parser = argparse.ArgumentParser(prog="vit2d", description="Vision Transformers with 2D tensor parallelism.")
    parser.add_argument("--version", action="version", version=f"vit2d {version('vit2d')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, config: bool = False, weights: bool = False) -> argparse.ArgumentParser:
        """Adds a command, with the shared options of those that take a config or weights."""
        sub = subparsers.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if weights:
            sub.add_argument("weights", help=_WEIGHTS)
            sub.add_argument("--ema", action="store_true", help="take the averaged weights")
            sub.add_argument("--best", action="store_true", help="take a run's best checkpoint, not its last")
        if config:
            sub.add_argument("--config", required=name in ("train", "verify"), help=_CONFIG)
            sub.add_argument("--nproc", type=_positive_int, default=1, help="the number of processes")
        if config or name in ("data", "export", "inspect"):
            sub.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a config key")
        return sub

    train = command("train", "train a model, or continue a run", config=True)
    train.add_argument("--max-restarts", type=int, default=0, help="with --nproc: how often to restart after a failure")

    data = command("data", "show how a config's data is understood, without training")
    data.add_argument("--config", required=True, help=_CONFIG)
    data.add_argument("--check", action="store_true", help="decode every file, on all cores, and name the unusable")
    data.add_argument("--sheet", metavar="FILE", help="draw augmented training samples with their labels, as a .png")

    command("models", "list the models")
    command("verify", "compare a config's model on its grid with timm, also in its own precision", config=True)

    plan = command("plan", "estimate memory, traffic and speed on every grid", config=True)
    plan.add_argument("model", nargs="?", help="a model's name, its weights or a run")
    plan.add_argument("--all", action="store_true", help="list every layout, and not only the best few")
    plan.add_argument("--memory-gb", help="a device's memory (default 80)")
    plan.add_argument("--tflops", help="a device's sustained rate (default 400)")
    plan.add_argument("--bandwidth-gbit", help="what a device can send to another node in a second (default 400)")
    plan.add_argument("--node-bandwidth-gbit", help="and within its node (default 2400)")
    plan.add_argument("--gpus-per-node", help="default 8")

    score = command("eval", "score weights, overall and for each class", config=True, weights=True)
    score.add_argument(
        "--data",
        help="a folder of classes, of images and masks, a CSV list or shards (default: the config's or the run's data)",
    )
    score.add_argument("--split", choices=["val", "test"], default="val", help="the split to score (default: val)")
    score.add_argument("--output", help="also write the scores to this JSON file")
    score.add_argument(
        "--knn",
        type=_positive_int,
        nargs="?",
        const=20,
        metavar="K",
        help="score the backbone by its K nearest training samples (default 20), and not by a head",
    )

    embed = command("embed", "write the features of files, or of the files in folders", config=True, weights=True)
    embed.add_argument("inputs", nargs="+", metavar="FILE")
    embed.add_argument("--output", required=True, help="a .npz file, which gets `features` and `paths`")
    embed.add_argument("--patches", action="store_true", help="a vector for each patch, and not one for each file")

    predict = command("predict", "run weights on files, or on the files in folders", config=True, weights=True)
    predict.add_argument("inputs", nargs="+", metavar="FILE")
    predict.add_argument("--top", type=_positive_int, default=3, help="how many labels to give for each file")
    predict.add_argument(
        "--output",
        help="a .csv, .json or .jsonl file (default: the terminal), or a new folder for masks",
    )
    predict.add_argument("--format", choices=["text", "csv", "json", "jsonl"], help="default: by the output's name")
    predict.add_argument(
        "--classes", nargs="+", metavar="NAME", help="class names; CLIP and SigLIP weights build a head from them"
    )
    for sub in (score, predict):
        sub.add_argument("--template", action="append", help="for CLIP and SigLIP, a prompt such as 'a photo of a {}.'")

    command("inspect", "describe weights, and say whether they load", weights=True)

    export = command("export", "write weights for timm, transformers, PEFT, ONNX Runtime or vit2d", weights=True)
    export.add_argument("output", help="a new folder, or a new .onnx file")
    export.add_argument(
        "--format",
        choices=["timm", "transformers", "peft", "onnx", "vit2d"],
        help="default: onnx for a .onnx file, vit2d with --quantize or a decoder, and otherwise timm",
    )
    export.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], default="fp32")
    export.add_argument("--quantize", metavar="SCHEME", help="int8, fp8, int4, or int4-gN for groups of N")
    return parser
