"""One function per command: it calls the engine, and prints. It returns the exit status, or None for 0."""

import sys
from argparse import Namespace
from collections import deque
from pathlib import Path

from ...models.parallel import World
from ...models.weights import default_format, describe, require_finished
from ...models.weights import export as export_weights
from .. import inference
from ..config import load_config
from ..model_builder import join_world
from ..monitoring import launched_rank, log
from ..printable import printable, printable_lines
from ..tasks import Features
from ..training import PlannedRun, Preview, run_config
from . import arguments, outputs, reports
from .embeddings import write_embeddings
from .predictions import write_predictions


def train(options: Namespace) -> None:
    run_config(load_config(options.config, options.set))


def data(options: Namespace) -> int:
    preview = Preview.of(load_config(options.config, options.set))
    print(preview.summary(), flush=True)
    problems = []
    if options.check:
        problems = preview.unreadable_samples()
        for problem in problems:
            print(printable(problem))
        total = len(preview.data.splits.train) + len(preview.data.splits.val)
        print(f"{len(problems):,} of {total:,} samples cannot be used.")
    if options.sheet:
        preview.write_sheet(Path(options.sheet))
        print(f"Wrote {options.sheet}")
    return 1 if problems else 0


def models(options: Namespace) -> None:
    for line in reports.model_lines():
        print(line)


def verify(options: Namespace) -> int:
    verdict = inference.verify(load_config(options.config, options.set))
    if not _is_first_rank():
        return 0  # or torchrun could end rank 0 before it has printed
    print(f"vit2d on {verdict.grid} against timm in float64, on {verdict.samples} random samples")
    for found, kind in ((verdict.exact, "largest"), (verdict.configured, "relative")):
        print(f"in {found.title}:")
        print(f"  {kind} logit error     {found.logits:.2e}")
        print(f"  {kind} gradient error  {found.gradients:.2e} ({found.worst_parameter})")
        print(f"  {'OK: within' if found.passed else 'FAILED: above'} {found.tolerance:.2g}")
    return 0 if verdict.passed else 1


def plan(options: Namespace) -> None:
    config = arguments.plan_config(options)
    if config.notice:
        print(f"{config.notice}\n")
    for part in reports.plan_parts(PlannedRun.of(config, options.nproc), options.all):
        print(part)


def eval(options: Namespace) -> None:
    config = arguments.eval_config(options)
    if options.output:
        world = World(config.parallel.device, config.parallel.timeout)
        world.on_first_rank(lambda: outputs.check_for_scores(Path(options.output), config))
    evaluation, classes = inference.score(config, options.knn, options.split)
    if _is_first_rank():
        print(reports.scores_as_text(evaluation, classes))
        if options.output:
            reports.write_scores(evaluation, classes, Path(options.output))


def predict(options: Namespace) -> None:
    request = arguments.request_from(options)
    config = arguments.predict_config(options, request)
    world = join_world(config)
    class_names = request.recorded.class_names or []
    world.on_first_rank(lambda: outputs.check_for_predictions(options.output, config, class_names))
    inputs = arguments.inputs_from(options, request, config, world)
    # Lines of results on a terminal show progress themselves, and a bar would tear them.
    title = None if options.output is None and sys.stdout.isatty() else "Predicting"
    predictor = inference.Predictor.for_command(config, options.top)
    if predictor.gives_maps:
        folder = world.on_first_rank(lambda: outputs.picture_folder(options.output))
        count = predictor.write_maps(inputs, folder, title)
        log.info(f"Wrote {count:,} {'file' if count == 1 else 'files'} to {folder}")
        return
    predictions = predictor.stream(inputs, title)
    if _is_first_rank():
        write_predictions(predictions, options.output, options.format)
    else:
        deque(predictions, maxlen=0)  # runs this rank's part of the model


def embed(options: Namespace) -> None:
    output = Path(options.output)
    outputs.require_npz_name(output)
    request = arguments.request_from(options)
    config = request.config(None, {})
    world = join_world(config)
    world.on_first_rank(lambda: outputs.check_for_embeddings(output, config))
    inputs = arguments.inputs_from(options, request, config, world)
    predictor = inference.Predictor.for_command(config, top=None)
    embeddings = predictor.stream(inputs, "Embedding", Features(options.patches))
    if _is_first_rank():
        write_embeddings(embeddings, output)
    else:
        deque(embeddings, maxlen=0)  # runs this rank's part of the model


def inspect(options: Namespace) -> None:
    weights, overrides = arguments.weights_from(options)
    print(printable_lines(describe(weights, overrides)))


def export(options: Namespace) -> None:
    arguments.refuse_keys_that_export_ignores(options.set)
    if not options.best:
        require_finished(Path(options.weights).expanduser())
    weights, overrides = arguments.weights_from(options)
    output = Path(options.output)
    target = options.format or default_format(weights, output, options.quantize)
    for note in export_weights(weights, output, target, options.dtype, options.quantize, overrides):
        print(f"note: {note}")
    has_head = bool((weights.known_fields | overrides)["num_classes"])
    call = reports.loading_call(target, options.output, has_head)
    print(f"Exported {weights.origin} to {options.output}. Load it with {call}")


def _is_first_rank() -> bool:
    return launched_rank() == 0
