"""The source `digits`: the 8x8 digits that come with vit2d."""

from ....models.preprocessing import Preprocessing
from ...config import Config
from ..builtin import all_digits
from ..splits import ImageArray, Splits, hold_out
from .source import Request, Source

DIGIT_NAMES = [str(digit) for digit in range(10)]
_VAL_FRACTION = 0.2


class Digits(Source):
    class_count = 10
    may_have_deep_pixels = False

    def open(self, request: Request) -> Splits:
        digits = all_digits()
        train, val = hold_out(ImageArray(digits.images, digits.labels), digits.labels, _VAL_FRACTION)
        return Splits(train, val, DIGIT_NAMES, Preprocessing((0.305,), (0.376,), 1.0))

    def ignores_paths(self, config: Config) -> bool:
        return True
