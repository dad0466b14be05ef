"""Reads the backbone or classifier in another library's state dict, strictly, and says what it assumed."""

import re
from collections.abc import Sequence
from dataclasses import replace

from swinkit._log import log
from swinkit.models import BackboneConfig, Preprocessing
from swinkit.models.network import meta_model
from swinkit.weights import imagenet
from swinkit.weights.checkpoint import Checkpoint, Unusable, check_tensors, listing
from swinkit.weights.state_dicts.layout import Layout, recognise, rename
from swinkit.weights.state_dicts.source import MissingTensor, Renamed, Source

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_SEQUENTIAL_HEAD = re.compile(r"(?<![^.])(heads?|fc|classifier)\.\d+(?=\.(weight|bias)$)")
_PRETRAINING_PARTS = re.compile(r"(\w+\.)?(pooler\.dense\.|(embeddings\.)?mask_token$)|decoder[._]|n_averaged$")


class BackboneReader:
    def __init__(self, source: Source, layouts: Sequence[Layout]) -> None:
        self.source, self.renamed = source, Renamed(source)
        self.unexpected: list[str] = []
        self.skipped: dict[str, None] = {}  # the other parts of a larger model, in order

        plain = {key: _SEQUENTIAL_HEAD.sub(r"\1", _WRAPPERS.sub("", key)) for key in source.tensors}
        self.layout, self.prefix, names = recognise(list(plain.values()), layouts)
        for key, tensor in source.tensors.items():
            ours = names.get(plain[key])
            if ours and ours not in self.renamed.original_keys:
                self.renamed.original_keys[ours] = key
                (self.renamed.buffers if ours.endswith(self.layout.buffers) else self.renamed.state)[ours] = tensor
            elif not plain[key].startswith(self.prefix):
                self.skipped[".".join(plain[key].split(".")[: self.prefix.count(".")])] = None
            elif part := _PRETRAINING_PARTS.match(plain[key].removeprefix(self.prefix)):
                self.skipped[part[0].rstrip("._")] = None
            else:
                self.unexpected.append(key)

    def read(self) -> Checkpoint:
        state, assumptions = self.renamed.state, self.renamed.assumptions
        try:
            config = self.layout.infer_config(self.renamed)
        except MissingTensor as error:
            raise Unusable(f"{self._original_key(error.args[0])} is missing or misshapen.") from None
        expected = self.layout.to_theirs(meta_model(config).state_dict())
        check_tensors(state, expected, self._original_key, self.unexpected)

        preprocessing, (labels, label_ids) = self._preprocessing(config), self._labels(config)
        head = self.renamed.original_keys.get("head.weight", "")
        if _SEQUENTIAL_HEAD.search(head) and head.removesuffix(".weight") not in self.layout.rules["head"].split("|"):
            assumptions.append(f"that {head.removesuffix('.weight')} is the whole head, but for dropout")
        multi_label = self.source.metadata.multi_label
        if config.num_classes == 1 and not multi_label:  # a softmax would always give 100%
            multi_label = True
            assumptions.append("that its one output is scored by a sigmoid (for a regression, call the model)")
        if self.skipped:
            taken = self.prefix.rstrip(".") or "the model"
            hint = " For a whole UperNet, give `keep_head`." * self._is_head_unasked()
            log.warning(f"{self.source.name}: took {taken}, and left {listing(self.skipped, 10)}.{hint}")
        if assumptions:
            log.warning(f"{self.source.name} ({self.layout.library} layout): assumed {'; '.join(assumptions)}.")
        return Checkpoint(config, self.layout.to_ours(state), preprocessing, labels, label_ids, multi_label)

    def _is_head_unasked(self) -> bool:
        overrides = self.source.overrides
        return "decode_head" in self.skipped and overrides.keep_head is None and overrides.num_classes != 0

    def _original_key(self, key: str) -> str:
        """The file's name for one of our tensors. A missing one gets the spelling that the other blocks use."""
        if key in self.renamed.original_keys:
            return self.renamed.original_keys[key]
        stage, block = (re.search(rf"{part}\.(\d+)", key) for part in ("(?:stages|output_norms)", "blocks"))
        depths = [0] * (int(stage[1]) if stage else 0) + [int(block[1]) + 1 if block else 0]
        names = filter(None, (rename(key, {ours: theirs}) for ours, theirs in self.layout.pairs(depths)))
        present = re.sub(r"\d+", "", " ".join(self.renamed.original_keys.values()))
        return self.prefix + max(names, key=lambda name: re.sub(r"\d+", "", name) in present, default=key)

    def _preprocessing(self, config: BackboneConfig) -> Preprocessing:
        if known := self.source.metadata.preprocessing:
            mean, std = (_per_channel(numbers, config.in_channels) for numbers in (known.mean, known.std))
            return replace(known, mean=mean, std=std)
        guess = self.layout.usual_preprocessing(config, self.source.name).for_new_channels(config.in_channels)
        resizing = f"a resize to {guess.resize} and a crop" if guess.resize else "a resize"
        parts = [f"{resizing} to {guess.size[0]} x {guess.size[1]} (size)", *self.source.describe_normalisation(guess)]
        self.renamed.assumptions.append(", ".join(parts))
        return guess

    def _labels(self, config: BackboneConfig) -> tuple[tuple[str, ...] | None, tuple[str, ...] | None]:
        metadata, overrides = self.source.metadata, self.source.overrides
        labels, label_ids = metadata.labels, metadata.label_ids
        if config.num_classes == 0:
            return None, None
        if labels is None and config.num_classes == 1000:
            if overrides.num_classes in (None, 1000) and not overrides.new_head:
                self.renamed.assumptions.append("that its 1000 classes are ImageNet's (model.labels)")
            labels = imagenet.names()
        elif labels == imagenet.synsets():
            labels = imagenet.names()
        return labels, label_ids or (imagenet.synsets() if labels and imagenet.are_names(labels) else None)


def _per_channel(numbers: tuple[float, ...], channels: int) -> tuple[float, ...]:
    """People change a model's channels and leave three values in its preprocessing."""
    if len(numbers) == channels:
        return numbers
    if len(set(numbers)) > 1:
        log.warning(f"Its preprocessing has {numbers} for {channels} channels; took the average for each.")
    return (sum(numbers) / len(numbers),) * channels
