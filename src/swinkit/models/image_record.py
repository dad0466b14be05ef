"""Which images a model has learnt from. It is saved with the weights; `swinkit.data.splits` makes and reads it."""

from base64 import b64decode, b64encode
from dataclasses import dataclass, field

from swinkit._errors import UsageError
from swinkit._validation import validate

KEY_BYTES = 6  # against a million keys, about 4 unseen images in a billion are mistaken for seen ones


@dataclass(frozen=True)
class ImageRecord:
    """Hashes of the images' contents, sorted and concatenated. They cover every run that led to the model."""

    trained: bytes = field(default=b"", repr=False)
    validated: bytes = field(default=b"", repr=False)  # held out to choose the weights, and never trained on

    @property
    def validated_count(self) -> int:
        return len(self.validated) // KEY_BYTES

    def to_json(self) -> dict[str, str]:
        return {name: b64encode(keys).decode() for name, keys in vars(self).items()}

    @staticmethod
    def from_json(value: object) -> "ImageRecord":
        texts = validate("image_record", value, dict[str, str])
        try:
            record = ImageRecord(*(b64decode(texts[name], validate=True) for name in ("trained", "validated")))
        except ValueError as error:
            raise UsageError(f"image_record is damaged: {error}.") from error
        if len(record.trained) % KEY_BYTES or len(record.validated) % KEY_BYTES:
            raise UsageError("image_record is cut off.")
        return record
