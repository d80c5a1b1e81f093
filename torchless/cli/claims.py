"""The choice of the release of PyTorch that the placeholder claims to be."""

from importlib.metadata import distributions

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchless.errors import CommandError
from torchless.hook.metadata import TORCH_VERSION
from torchless.hook.placeholders import VERSION_FORM, VERSIONS


def parse_claim(text: str) -> str:
    if not VERSION_FORM.fullmatch(text):
        raise CommandError(f"{text!r} is not a release of PyTorch, such as 2.6.0 or 2.6.0+xpu")
    return str(Version(text if "+" in text else f"{text}+torchless"))


def best_claim(current: str | None) -> str:
    """The one that most installed packages accept. Ties go to `current`, the release that is followed, the newest."""
    pins = _installed_pins()
    kept = [current] if current and VERSION_FORM.fullmatch(current) else []
    named = [each.version for pin in pins for each in pin if each.operator in ("==", ">=")]
    unlisted = [parse_claim(version) for version in named if VERSION_FORM.fullmatch(version)]
    candidates = [*kept, TORCH_VERSION, *sorted(VERSIONS, key=Version, reverse=True), *unlisted]
    return max(candidates, key=lambda version: sum(pin.contains(version, prereleases=True) for pin in pins))


def _installed_pins() -> list[SpecifierSet]:
    pins = []
    for line in (line for each in distributions() for line in each.requires or () if line.lower().startswith("torch")):
        try:
            requirement = Requirement(line)
        except InvalidRequirement:  # installers ignore such a package too
            continue
        if requirement.name.lower() == "torch" and (
            not requirement.marker or requirement.marker.evaluate({"extra": ""})
        ):
            pins.append(requirement.specifier)
    return pins
