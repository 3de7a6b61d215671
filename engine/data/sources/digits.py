"""The source `digits`: the 8x8 digits that come with vit2d."""

from ....models.preprocessing import Preprocessing
from ...config import Config
from ..builtin import all_digits
from ..splits import ImageArray, Splits, is_held, where
from .source import Request, Source

DIGIT_NAMES = [str(digit) for digit in range(10)]
_VAL_FRACTION = 0.2


class Digits(Source):
    class_count = 10
    may_have_deep_pixels = False

    def open(self, request: Request) -> Splits:
        digits = all_digits()
        samples = ImageArray(digits.images, digits.labels)
        held = is_held(digits.labels, _VAL_FRACTION)
        return Splits(where(samples, ~held), where(samples, held), DIGIT_NAMES, Preprocessing((0.305,), (0.376,), 1.0))

    def ignores_paths(self, config: Config) -> bool:
        return True
