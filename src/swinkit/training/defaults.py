"""The defaults that all tasks share, and the options that a run may change when it resumes."""

import math
import os
from pathlib import Path

import torch
from torch import nn

from swinkit import weights
from swinkit._device import usable_cores
from swinkit._errors import UsageError, suggest
from swinkit._files import expand_home
from swinkit._log import log
from swinkit._numbers import round_to_two_digits
from swinkit.models import BackboneConfig, backbone_of
from swinkit.models.heads import config_class
from swinkit.tasks import TASKS, Task, tasks_that_take
from swinkit.tasks.options import FIXED_DEFAULTS, FlatOptions
from swinkit.tasks.trainable import TrainingTask
from swinkit.training.processes import Processes

_MACHINE_OPTIONS = ("device", "precision", "workers", "checkpointing", "save_minutes", "tensorboard")
_MAY_CHANGE = (*_MACHINE_OPTIONS, "batch_size", "accumulate", "epochs", "patience")
_USUAL_WINDOWS = 32  # the largest side in published models


def with_config(asked: FlatOptions, config: FlatOptions) -> FlatOptions:
    """Every run's config.toml has a `val_fraction` or `folds`, so asking for either drops the file's."""
    if asked.folds or asked.val_fraction:
        config = config.replace(val_fraction=None, folds=None, fold=None)
    return asked.with_defaults(**config.given())


def before_data(options: FlatOptions) -> FlatOptions:
    """Fill in the defaults that are needed to read the data and build the model."""
    needed = ("model", "scratch", "seed", "augment", "tune")
    options = options.with_defaults(augment=options.task and TASKS[options.task].default_augment)
    options = options.with_defaults(**{name: FIXED_DEFAULTS[name] for name in needed})
    return options.replace(scratch=True) if weights.is_untrained(options.model) else options


def check_task(options: FlatOptions, task: Task) -> None:
    """Refuse the options and the heads of other tasks."""
    for name in options.given():
        if not task.takes(name):
            others = " or ".join(tasks_that_take(name))
            raise UsageError(f"{name} is for --task {others}, and this run is to {task.name}.")
    if options.head:
        config_class(task.name, options.head)


def resolve(options: FlatOptions, task: TrainingTask, model: nn.Module, processes: Processes) -> FlatOptions:
    """Fill in every default. Each may depend on those filled in before it."""
    device, backbone = processes.device, backbone_of(model).config
    has_default_rate = options.lr is None and options.tune == "all" and not options.scratch
    if not hasattr(backbone, "drop_path"):
        if options.drop_path:
            raise UsageError(f"drop_path does nothing in a {backbone.kind}.")
        options = options.replace(drop_path=0.0)
    fixed = {name: value for name, value in FIXED_DEFAULTS.items() if TASKS[options.task].takes(name)}
    options = task.defaults(options, model, device).with_defaults(metric=task.metrics[0], **fixed)
    # Adam's best rate grows with about the square root of the batch.
    batch = options.lr_batch or options.batch_size * options.accumulate * processes.count
    growth = math.sqrt(min(batch, 1024) / 16)
    if options.tune == "head":  # nothing else learns, so a rate that was given is meant for the head
        options = options.with_defaults(head_lr=options.lr)
    is_partly_frozen = options.freeze and options.tune == "all" and not options.scratch
    if is_partly_frozen and task.counts["train"] < 500:
        # With good pretrained features and few images, the head should do most of the learning.
        options = options.with_defaults(lr=round_to_two_digits(1.5e-5 * growth))
        options = options.with_defaults(head_lr=max(round_to_two_digits(1.4e-3 * growth), options.lr))
    lr = (2.5e-4 if options.scratch else 5e-4 if options.tune == "biases" else 5e-5) * growth
    options = options.with_defaults(lr=round_to_two_digits(lr))
    # A new head needs a higher rate than the backbone, but raising --lr does not raise the head's default further.
    head_lr = {"all": 20, "biases": 2, "head": 60}[options.tune] * min(options.lr, round_to_two_digits(lr))
    cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    options = options.with_defaults(
        head_lr=options.lr if options.scratch else max(round_to_two_digits(head_lr), options.lr),
        head_weight_decay=options.weight_decay,
        warmup_epochs=min(options.epochs / 10, 5.0),
        step_epochs=_default_step_epochs(options.epochs) if options.schedule == "steps" else None,
        restart_epochs=math.ceil(options.epochs / 3) if options.schedule == "restarts" else None,
        plateau_epochs=2 if options.schedule == "plateau" else None,
        drop_path=0.0 if options.tune == "head" or (options.scratch and options.epochs < 20) else 0.1,
        device=device.type,
        precision="bf16" if has_bf16 else "fp16" if device.type == "cuda" else "fp32",
        workers=min(cores // 8, 8) if device.type == "cpu" else min(max(cores - 1, 0), 16),
    )
    if has_default_rate:  # last, so that the head's rate does not follow
        options = options.replace(lr=round_to_two_digits(options.lr * backbone.fine_tuning_rate))
    _check(options, task)
    _check_window(options, backbone)
    if options.bias_table_lr and not backbone_of(model).bias_tables():
        raise UsageError("bias_table_lr does nothing without a Swin V1 that has relative positions.")
    return _with_absolute_paths(options)


def _check(options: FlatOptions, task: TrainingTask) -> None:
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
    if "val" not in task.counts and (options.patience or options.schedule == "plateau"):
        raise UsageError("--patience and --schedule plateau need a validation score, and this run can have none.")
    if 2 * (options.crop_padding or 0) > min(options.size):
        raise UsageError(f"crop_padding is {options.crop_padding}, and may be at most half of the images' side.")
    if options.scratch and (options.freeze or options.tune != "all"):
        log.warning("The model starts from fresh weights, and those that are frozen will stay random.")
    if options.warmup_epochs >= options.epochs:
        log.warning("The warm-up lasts the whole run, so the rate never reaches its peak. Lower --warmup-epochs.")


def _check_window(options: FlatOptions, backbone: BackboneConfig) -> None:
    """A map is padded to whole windows, and the cost grows with the fourth power of their side."""
    side = max(backbone.map_sizes(options.size)[0])
    if options.window and max(backbone.windows or (0,)) > max(side, _USUAL_WINDOWS):
        raise UsageError(f"window is {options.window}, but at this size the largest map is only {side} tokens across.")


def resumed(saved: FlatOptions, asked: FlatOptions, run: Path) -> FlatOptions:
    """The saved options with the requested changes. A change that would make it a different run is refused."""
    asked = _with_absolute_paths(asked)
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


def _with_absolute_paths(options: FlatOptions) -> FlatOptions:
    """Name local models by their full paths, so that the run can resume from any working folder."""
    for name in ("model", "teacher"):
        source = getattr(options, name)
        if isinstance(source, str) and not weights.is_preset(source) and (path := Path(expand_home(source))).exists():
            options = options.replace(**{name: str(path.resolve())})
    return options


def _default_step_epochs(epochs: int) -> tuple[int, int]:
    """As in the usual 12 epochs of COCO, which step after 8 and 11."""
    return math.ceil(epochs * 8 / 12), math.ceil(epochs * 11 / 12)
