"""The defaults that all tasks share, and the options that a run may change when it resumes."""

import logging
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from swinkit import weights
from swinkit._device import usable_cores
from swinkit._errors import UsageError, suggest
from swinkit._files import expand_home
from swinkit._numbers import round_to_two_digits
from swinkit.models import backbone_of
from swinkit.tasks.options import TrainOptions
from swinkit.tasks.trainable import TrainingTask
from swinkit.training.processes import Processes

log = logging.getLogger("swinkit")

_MACHINE_OPTIONS = ("device", "precision", "workers", "checkpointing", "save_minutes", "tensorboard")
_MAY_CHANGE = (*_MACHINE_OPTIONS, "batch_size", "accumulate", "epochs", "patience")


def before_data(options: TrainOptions) -> TrainOptions:
    """What must be decided to read the data and build the model."""
    options = options.with_defaults(model="swin_t", seed=0, augment="photo", tune="all")
    if weights.is_untrained(options.model):
        return replace(options, scratch=True)
    return options.with_defaults(scratch=False)


def resolve(options: TrainOptions, task: TrainingTask, model: nn.Module, processes: Processes) -> TrainOptions:
    """Every option decided. Each default may depend on those decided before it."""
    device = processes.device
    options = task.defaults(options, model, device).with_defaults(
        task=task.name, metric=task.metrics[0], accumulate=1, optimizer="adamw", schedule="cosine", freeze=0
    )
    # Adam's best rate grows with about the square root of the batch.
    growth = math.sqrt(min(options.lr_batch or options.total_batch(processes.count), 1024) / 16)
    if options.tune == "head":  # nothing else learns, so a rate that was given is meant for the head
        options = options.with_defaults(head_lr=options.lr)
    is_partly_frozen = options.freeze and options.tune == "all" and not options.scratch
    if options.lr is None and is_partly_frozen and task.counts["train"] < 500:
        # Features that are good enough to freeze, and few images to better them with: the head does most of the work.
        options = options.with_defaults(
            lr=round_to_two_digits(1.5e-5 * growth), head_lr=round_to_two_digits(1.4e-3 * growth)
        )
    lr = (2.5e-4 if options.scratch else 5e-4 if options.tune == "biases" else 5e-5) * growth
    options = options.with_defaults(lr=round_to_two_digits(lr), weight_decay=0.05)
    # A new head needs a higher rate than the backbone, but someone who raises the backbone's has not asked for more.
    head_lr = {"all": 20, "biases": 2, "head": 60}[options.tune] * min(options.lr, round_to_two_digits(lr))
    cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    options = options.with_defaults(
        head_lr=options.lr if options.scratch else max(round_to_two_digits(head_lr), options.lr),
        head_weight_decay=options.weight_decay,
        layer_decay=1.0,
        warmup_epochs=min(options.epochs / 10, 5.0),
        step_epochs=_default_step_epochs(options.epochs) if options.schedule == "steps" else None,
        restart_epochs=math.ceil(options.epochs / 3) if options.schedule == "restarts" else None,
        plateau_epochs=2 if options.schedule == "plateau" else None,
        clip=5.0,
        drop_path=0.0 if options.tune == "head" or (options.scratch and options.epochs < 20) else 0.1,
        ema=0.0,
        val_fraction=task.val_fraction,
        patience=0,
        device=device.type,
        precision="bf16" if has_bf16 else "fp16" if device.type == "cuda" else "fp32",
        workers=min(cores // 8 if device.type == "cpu" else max(cores - 1, 0), 8),
        checkpointing=False,
        save_minutes=5.0,
        tensorboard=False,
    )
    _check(options, task)
    if options.bias_table_lr and not backbone_of(model).bias_tables():
        raise UsageError("bias_table_lr does nothing without a Swin V1 that has relative positions.")
    return replace(options, model=_absolute_source(options.model), teacher=_absolute_source(options.teacher))


def _check(options: TrainOptions, task: TrainingTask) -> None:
    if options.metric not in task.metrics:
        known = ", ".join(task.metrics)
        raise UsageError(
            f"metric must be one of {known}, not {options.metric!r}.{suggest(options.metric, task.metrics)}"
        )
    needs = {
        "step_epochs": (options.schedule == "steps", "--schedule steps"),
        "restart_epochs": (options.schedule == "restarts", "--schedule restarts"),
        "plateau_epochs": (options.schedule == "plateau", "--schedule plateau"),
        "crop_scale": (options.augment in ("photo", "aerial"), "--augment photo or aerial"),
        "crop_padding": (options.augment in ("photo", "aerial"), "--augment photo or aerial"),
        "distill": (options.teacher is not None, "--teacher"),
        "distill_weight": (options.teacher is not None, "--teacher"),
        "temperature": (options.distill == "soft", "--teacher and soft distillation"),
    }
    for name, (applies, condition) in needs.items():
        if name in options.given() and not applies:
            raise UsageError(f"{name} does nothing without {condition}.")
    if 2 * (options.crop_padding or 0) > min(options.size):
        raise UsageError(f"crop_padding is {options.crop_padding}, and may be at most half of the images' side.")
    if options.scratch and (options.freeze or options.tune != "all"):
        log.warning("The model starts from fresh weights, and those that are frozen will stay random.")
    if options.warmup_epochs >= options.epochs:
        log.warning("The warm-up lasts the whole run, so the rate never reaches its peak. Lower --warmup-epochs.")


def resumed(saved: TrainOptions, asked: TrainOptions, run: Path) -> TrainOptions:
    """The saved options, with those changes that leave it the same run."""
    asked = replace(asked, model=_absolute_source(asked.model), teacher=_absolute_source(asked.teacher))
    for name, value in asked.given().items():
        before = getattr(saved, name)
        was_an_object = name in ("model", "teacher") and not isinstance(value, str)
        if value != before and name not in _MAY_CHANGE and not was_an_object:
            raise UsageError(
                f"{run} was started with {name} {before!r}, so it cannot resume with {value!r}. "
                f"Start afresh with --overwrite, or from its weights in another run with --model {run}."
            )
    if asked.epochs and asked.epochs != saved.epochs:
        log.warning(f"The schedule now spans {asked.epochs} epochs instead of {saved.epochs}.")
    return asked.with_defaults(**saved.given())


def _absolute_source(source: Any) -> Any:
    """A local model by its full path, so that the run can resume from any working folder."""
    if not isinstance(source, str) or weights.is_preset(source):
        return source
    path = Path(expand_home(source))
    return str(path.resolve()) if path.exists() else source


def _default_step_epochs(epochs: int) -> tuple[int, int]:
    """As in the usual 12 epochs of COCO, which step after 8 and 11."""
    return math.ceil(epochs * 8 / 12), math.ceil(epochs * 11 / 12)
