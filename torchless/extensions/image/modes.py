"""torchvision's `ImageReadMode`. All but the first are also their numbers of channels."""

UNCHANGED, GRAY, GRAY_ALPHA, RGB, RGB_ALPHA = range(5)
